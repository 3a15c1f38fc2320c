"""The tables on which the runs in fixtures/ were trained. They must never change."""

from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"


def write_fixture_table(path):
    lines = ["dose,age,site,weight,cured"]
    for row in range(120):
        dose, age, site = row * 7 % 23 / 4, 20 + row * 11 % 41, "abc"[row * row % 7 % 3]
        cured = dose + (site == "b") + row * 37 % 11 / 2 > 5.5
        lines.append(f"{dose},{age},{site},{1 + row % 3},{'yes' if cured else 'no'}")
    Path(path).write_text("\n".join([*lines, ""]), encoding="utf-8")


def write_rules_table(path):
    """Write columns whose typing, matching, scaling or event depends on `rules_version`."""
    lines = ["pid,patient_id,genotype,region,postal_code,born,income,code,dose,weight,outcome"]
    for row in range(160):
        genotype = ("AA", "Aa", "aa", "BB")[row * 3 % 13 % 4]
        region = ("APAC", "EU", "NA", "")[row * 5 % 17 % 4]
        postal_code = ("02134", "07030", "10001", "94110")[row * 7 % 19 % 4]
        born = f"15/06/{55 + row * 11 % 31}"
        income = 999999 if row == 17 else 30 + row * 13 % 43
        code = 9999999999 if row % 50 == 3 else row * 17 % 29
        dose = "" if row % 7 == 2 else row * 7 % 23 / 4
        is_good = row * 13 % 43 / 20 + (genotype == "aa") + row * 37 % 11 / 3 > 2.3
        cells = [1000 + row * 7 % 160, f"P{row // 8}", genotype, region, postal_code, born, income]
        cells += [code, dose, 0.5 + row % 4 / 3, "good" if is_good else "bad"]
        lines.append(",".join(map(str, cells)))
    Path(path).write_text("\n".join([*lines, ""]), encoding="utf-8")


def write_tables():
    """Write both tables to the working directory, under the names that the fixtures expect."""
    write_fixture_table("table.csv")
    write_rules_table("rules.csv")
