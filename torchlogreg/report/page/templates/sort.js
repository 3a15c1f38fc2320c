const collator = new Intl.Collator(undefined, { numeric: true });

function compare(a, b, sign) {
  // Cells with no value go last, whichever way the column is sorted.
  const isText = (cell) => !("order" in cell.dataset);
  const isEmpty = (cell) => isText(cell) && cell.textContent === "";
  if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
  if (isText(a) !== isText(b)) return isText(a) - isText(b);
  if (isText(a)) return sign * collator.compare(a.textContent, b.textContent);
  return sign * (a.dataset.order - b.dataset.order);
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const index = heading.cellIndex;
    body.append(...[...body.rows].sort((a, b) => compare(a.cells[index], b.cells[index], sign)));
  });
}
