{% macro paragraph(text, properties="", is_bold=False, size=18) %}
<w:p><w:pPr>{{ properties | safe }}<w:rPr><w:sz w:val="{{ size }}"/></w:rPr></w:pPr><w:r><w:rPr><w:rFonts w:ascii="Times New Roman" w:hAnsi="Times New Roman"/>{% if is_bold %}<w:b/>{% endif %}<w:sz w:val="{{ size }}"/></w:rPr><w:t xml:space="preserve">{{ text }}</w:t></w:r></w:p>
{% endmacro %}
{% set title = '<w:keepNext/><w:spacing w:before="240" w:after="120"/>' %}
{% set spacing = '<w:spacing w:before="30" w:after="30"/>' %}
{% set centered = spacing ~ '<w:jc w:val="center"/>' %}
<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><w:body>
{% for table in manuscript.tables %}
{{ paragraph(table.caption, title, True, 22) }}
<w:tbl>
<w:tblPr><w:tblW w:w="5000" w:type="pct"/><w:tblBorders><w:top w:val="single" w:sz="8"/><w:bottom w:val="single" w:sz="8"/></w:tblBorders><w:tblCellMar><w:left w:w="60" w:type="dxa"/><w:right w:w="60" w:type="dxa"/></w:tblCellMar></w:tblPr>
<w:tblGrid>{% for name in table.headings %}<w:gridCol w:w="{{ 2400 if loop.first else 1900 if "CI" in name else 720 if name | length < 3 else 1200 }}"/>{% endfor %}</w:tblGrid>
<w:tr><w:trPr><w:tblHeader/></w:trPr>
{% for name in table.headings %}<w:tc><w:tcPr><w:tcBorders><w:bottom w:val="single" w:sz="4"/></w:tcBorders></w:tcPr>{{ paragraph(name, spacing if loop.first else centered, True) }}</w:tc>{% endfor %}
</w:tr>
{% for row in table.padded_rows %}
<w:tr><w:trPr><w:cantSplit/></w:trPr>
{% if row.kind == "section" %}
<w:tc><w:tcPr><w:gridSpan w:val="{{ row.cells | length }}"/></w:tcPr>{{ paragraph(row.cells[0], title, True) }}</w:tc>
{% else %}
<w:tc>{{ paragraph(row.cells[0], spacing ~ '<w:ind w:left="200"/>' if row.kind == "level" else spacing) }}</w:tc>
{% for cell in row.cells[1:] %}<w:tc>{{ paragraph(cell, centered) }}</w:tc>{% endfor %}
{% endif %}
</w:tr>
{% endfor %}
</w:tbl>
{{ paragraph(table.notes, '<w:spacing w:before="80"/>', False, 16) }}
{% endfor %}
{{ paragraph("Methods", title, True, 22) }}
{{ paragraph(manuscript.methods, "", False, 22) }}
<w:sectPr><w:pgSz w:w="11906" w:h="16838"/><w:pgMar w:top="1134" w:right="1134" w:bottom="1134" w:left="1134" w:header="567" w:footer="567" w:gutter="0"/></w:sectPr>
</w:body></w:document>
