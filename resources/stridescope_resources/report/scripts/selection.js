// The selection, which all sections share. The address holds it as #node=ID.

const sidebar = getElement("sidebar");
const EMPTY_HEADING = [getElement("layer-name").textContent, getElement("identity").textContent];
let detailsPromise = null;
let focusBeforeSidebar = null;

const loadDetails = () => (detailsPromise ??= decompressData("details"));

function navigateToNode(id, options) {
  if (id !== selectedId) history.pushState(null, "", getNode(id).href);
  selectNode(id, options);
}

async function selectFromAddress() {
  const { hash } = location;
  const key = new URLSearchParams(hash.slice(1)).get("node");
  let id = key;
  if (key !== null && !getNode(key)) {
    const { aliases } = await loadDetails();
    if (location.hash !== hash) return;
    if (Object.hasOwn(aliases, key)) id = aliases[key];
  }
  selectNode(id);
}

function selectNode(id, { shouldCenter = true, shouldScrollPage = true } = {}) {
  selectedId = id;
  showSelectionInTable();
  if (shouldCenter && getNodeRect(id)) {
    if (shouldScrollPage && !isGraphOnScreen()) scrollToGraph();
    centerOnNode(id);
  }
  drawGraph();
  drawMemoryMap();
  showSelectionInSqnrPlot();
  showDetails(id);
}

function isGraphOnScreen() {
  const { top, bottom } = viewport.getBoundingClientRect();
  // In a narrow window, the sidebar covers the bottom of the page.
  const visibleBottom = sidebar.offsetLeft > 0 ? innerHeight : sidebar.offsetTop;
  return top >= 0 && bottom <= visibleBottom;
}

const scrollToGraph = () => scrollTo(0, getElement("graph-anchor").offsetTop);

async function showDetails(id) {
  const node = getNode(id);
  const data = node && (await loadDetails());
  if (selectedId !== id) return;
  const hadFocus = sidebar.contains(document.activeElement);
  const [details, nodeHistory, bufferMapIndex] = node ? data.nodes[nodeIndices.get(id)] : ["", "", null];
  const missingHeading = id === null ? EMPTY_HEADING : [id, "This report has no node with this id or name."];
  [getElement("layer-name").textContent, getElement("identity").textContent] = node
    ? [node.cells[0], node.subtitle]
    : missingHeading;
  getElement("details").innerHTML = details;
  getElement("history").innerHTML = nodeHistory && `<h3>History</h3>${nodeHistory}`;
  // Either a map, or a string that explains why the node has none.
  const entry = node ? data.bufferMaps[bufferMapIndex] : "";
  bufferMap = entry.caption ? { ...entry, colorNames: data.usageColors } : null;
  getElement("buffer").hidden = !node;
  getElement("caption").textContent = entry.caption ?? entry;
  getElement("buffer-map").hidden = !bufferMap;
  drawBufferMap();
  sidebar.scrollTop = 0;
  sidebar.dataset.node = id ?? "";
  // The focused link has been replaced.
  if (hadFocus) sidebar.focus();
}

function goToSection(target) {
  target.focus({ preventScroll: true });
  if (target === viewport) scrollToGraph();
  else if (target !== sidebar) target.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || hasModifier(event)) return;
  if (!link.hash.startsWith("#node=")) {
    // Following the link would remove the selection from the address.
    event.preventDefault();
    goToSection(getElement(link.hash.slice(1)));
  } else if (link.hash === location.hash) {
    selectFromAddress();
  }
});
sidebar.addEventListener("focusin", ({ relatedTarget }) => {
  if (relatedTarget && !sidebar.contains(relatedTarget)) focusBeforeSidebar = relatedTarget;
});
document.addEventListener("keydown", (event) => {
  if (hasModifier(event)) return;
  if (event.key === "Escape" && sidebar.contains(event.target)) {
    (focusBeforeSidebar?.isConnected ? focusBeforeSidebar : getElement("filter")).focus();
  } else if (event.key === "ArrowRight" && event.target.matches("main a[href^='#node=']")) {
    event.preventDefault();
    event.target.click();
    sidebar.focus();
  }
});
addEventListener("hashchange", selectFromAddress);

updateTable();
drawMemoryMap();
decompressData("graph").then(async (graphData) => {
  graph = graphData;
  centerOnNode(nodes.find((node) => getNodeRect(node.id))?.id);
  await selectFromAddress();
  document.body.dataset.ready = Math.round(performance.now());
});
