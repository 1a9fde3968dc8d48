// The node table. Only rows[start:end] are in the DOM, and the range grows with scrolling and with the focus.

const PAGE_ROW_COUNT = 200;
const tableElement = getElement("table");
const tableViewport = getElement("table-viewport");
const table = { rows: [], start: 0, end: 0, sortColumn: null, sortSign: 1 };
const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;
const normalizeText = (text) => text.replace(/ {2,}/g, " ").replaceAll("×", "x").replaceAll("µ", "u");

// The same rules as filter_rows in reports/filtering.py.
function filterRows(query, rows) {
  if (!query) return rows;
  const literal = normalizeText(query).toLowerCase();
  const getText = (node) => (node.searchText ??= normalizeText([...node.cells, node.reason].join("\n")).toLowerCase());
  const matches = rows.filter((node) => getText(node).includes(literal));
  if (matches.length || new RegExp(paddingPattern).test(literal)) return matches;
  try {
    const pattern = new RegExp(normalizeText(query), "im");
    return rows.filter((node) => pattern.test(getText(node)));
  } catch {
    return [];
  }
}

function compareRows(a, b) {
  const { sortColumn: column, sortSign } = table;
  const [keyA, keyB] = [a, b].map((node) => node.sortKeys[column] ?? node.cells[column]);
  return sortSign * (typeof keyA === "number" ? keyA - keyB : compareNaturally(keyA, keyB));
}

function formatTotals(rows) {
  const timeUs = rows.reduce((sum, node) => sum + node.timeUs, 0);
  const copyCount = rows.filter((node) => node.copies).length;
  const [unit, size] = timeUs >= 1e3 ? ["ms", 1e3] : ["µs", 1];
  const time = (timeUs / size).toLocaleString("en", { maximumSignificantDigits: 3 });
  return [
    timeUs && `${time} ${unit} (${((100 * timeUs) / totalTimeUs).toFixed(1)}% of the run)`,
    copyCount && `${copyCount} copying`,
  ].filter(Boolean);
}

function updateTable() {
  const candidates = nodes.filter((node) => getElement("constants").checked || !node.isConstant);
  table.rows = filterRows(getElement("filter").value, candidates);
  if (table.sortColumn !== null) table.rows.sort(compareRows);
  const [matchCount, totalCount] = [table.rows, candidates].map((rows) => rows.length.toLocaleString("en"));
  getElement("row-count").textContent = [`${matchCount} of ${totalCount} nodes`, ...formatTotals(table.rows)].join(", ");
  resetRows(0);
}

function createRow(node) {
  const body = Object.assign(document.createElement("tbody"), { nodeId: node.id });
  body.classList.toggle("selected", node.id === selectedId);
  const row = appendElement(body, "tr");
  appendElement(appendElement(row, "td", "", "name"), "a", node.cells[0]).href = node.href;
  for (let index = 1; index < columns.length; index++) {
    appendElement(row, "td", node.cells[index], columns[index].className);
  }
  if (node.reason) {
    const cell = appendElement(appendElement(body, "tr"), "td", "", "reason");
    cell.colSpan = columns.length;
    appendElement(cell, "div", node.reason);
  }
  return body;
}

function resetRows(start) {
  tableElement.replaceChildren(tableElement.tHead);
  table.start = table.end = start;
  appendRows();
  tableViewport.scrollTop = 0;
}

function appendRows() {
  const rows = table.rows.slice(table.end, table.end + PAGE_ROW_COUNT);
  table.end += rows.length;
  tableElement.append(...rows.map(createRow));
}

function prependRows() {
  const rows = table.rows.slice(Math.max(table.start - PAGE_ROW_COUNT, 0), table.start);
  const distanceToEnd = tableViewport.scrollHeight - tableViewport.scrollTop;
  table.start -= rows.length;
  tableElement.tHead.after(...rows.map(createRow));
  tableViewport.scrollTop = tableViewport.scrollHeight - distanceToEnd;
}

// Scrolls the table, but not the page, to the row at `index`, and returns the row's element.
function revealRow(index) {
  if (index < table.start || index >= table.end) resetRows(Math.max(index - PAGE_ROW_COUNT / 2, 0));
  const body = tableElement.tBodies[index - table.start];
  const [top, bottom] = [body.offsetTop - tableElement.tHead.offsetHeight, body.offsetTop + body.offsetHeight];
  tableViewport.scrollTop = Math.min(Math.max(tableViewport.scrollTop, bottom - tableViewport.clientHeight), top);
  return body;
}

function showSelectionInTable() {
  for (const body of tableElement.tBodies) body.classList.toggle("selected", body.nodeId === selectedId);
  const index = table.rows.indexOf(getNode(selectedId));
  if (index >= 0) revealRow(index);
}

columns.forEach((column, index) => {
  const header = appendElement(getElement("headers"), "th", "", column.className);
  appendElement(header, "button", column.title);
  header.onclick = () => {
    const initialSign = column.className === "number" ? -1 : 1;
    table.sortSign = table.sortColumn === index ? -table.sortSign : initialSign;
    table.sortColumn = index;
    for (const sibling of getElement("headers").children) sibling.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", table.sortSign > 0 ? "ascending" : "descending");
    updateTable();
  };
});
getElement("filter").oninput = getElement("constants").onchange = updateTable;
tableViewport.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = tableViewport;
  if (scrollTop + 2 * clientHeight > scrollHeight) appendRows();
  if (table.start > 0 && scrollTop < clientHeight) prependRows();
});
tableElement.addEventListener("focusin", ({ target }) => {
  const body = target.closest("tbody");
  if (body === tableElement.lastChild) appendRows();
  if (table.start > 0 && body === tableElement.tBodies[0]) prependRows();
});
tableElement.addEventListener("click", ({ target }) => {
  const body = target.closest("tbody");
  if (!body || target.closest("a") || !getSelection().isCollapsed) return;
  body.querySelector("a").focus({ preventScroll: true });
  navigateToNode(body.nodeId);
});
tableElement.addEventListener("keydown", (event) => {
  const body = event.target.closest("tbody");
  const offsets = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
  if (!body || hasModifier(event) || !Object.hasOwn(offsets, event.key)) return;
  event.preventDefault();
  const requestedIndex = table.rows.indexOf(getNode(body.nodeId)) + offsets[event.key];
  const index = Math.min(Math.max(requestedIndex, 0), table.rows.length - 1);
  revealRow(index).querySelector("a").focus();
  // Each step replaces the history entry, so that Back does not replay every row.
  history.replaceState(null, "", table.rows[index].href);
  selectNode(table.rows[index].id, { shouldScrollPage: false });
});
