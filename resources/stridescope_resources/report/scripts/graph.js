// The graph. Only the elements inside the viewport are in the DOM.

const MARGIN = 20;
const DRAG_THRESHOLD = 4;
const ZOOM_STEP = 1.25;
const viewport = getElement("viewport");
const graphPanel = getElement("graph-panel");
let graph = null;
let scale = 1;
let drag = null;

const getNodeRect = (id) => (graph && Object.hasOwn(graph.nodeRects, id) ? graph.nodeRects[id] : null);

function resizeExtent() {
  const [width, height] = graph.size.map((size) => size + 2 * MARGIN);
  Object.assign(getElement("extent").style, { width: `${width * scale}px`, height: `${height * scale}px` });
  return [width, height];
}

function drawGraph() {
  if (!graph) return;
  const [width, height] = resizeExtent();
  const visibleHeight = Math.min(viewport.clientHeight / scale, height);
  const visibleTop = Math.min(viewport.scrollTop / scale, height - visibleHeight) - MARGIN;
  const fragments = graph.elements
    .filter(([top, bottom]) => bottom >= visibleTop && top <= visibleTop + visibleHeight)
    .map(([, , markup]) => markup);
  if (getNodeRect(selectedId)) {
    const [left, top, right, bottom] = getNodeRect(selectedId);
    const size = `width="${right - left + 6}" height="${bottom - top + 6}"`;
    fragments.push(`<rect class="selection" x="${left - 3}" y="${top - 3}" ${size} rx="8"/>`);
  }
  const drawing = getElement("drawing");
  Object.assign(drawing.style, { width: `${width * scale}px`, height: `${visibleHeight * scale}px` });
  drawing.setAttribute("viewBox", `${-MARGIN} ${visibleTop} ${width} ${visibleHeight}`);
  drawing.innerHTML = fragments.join("");
}

function getViewportCenter() {
  const { left, top } = viewport.getBoundingClientRect();
  return [left + viewport.clientWidth / 2, top + viewport.clientHeight / 2];
}

// Scrolls until the graph point (x, y) is at the window point (clientX, clientY).
function alignPoint([x, y], [clientX, clientY]) {
  // The extent limits the scroll position, so it is resized first.
  drawGraph();
  const { left, top } = getElement("extent").getBoundingClientRect();
  viewport.scrollBy(left + (x + MARGIN) * scale - clientX, top + (y + MARGIN) * scale - clientY);
  drawGraph();
}

function setScale(requestedScale, anchor = getViewportCenter()) {
  if (!graph) return;
  const { left, top } = getElement("extent").getBoundingClientRect();
  const point = [(anchor[0] - left) / scale - MARGIN, (anchor[1] - top) / scale - MARGIN];
  scale = Math.min(Math.max(requestedScale, 0.05), 3);
  alignPoint(point, anchor);
}

function centerOnNode(id) {
  const rect = getNodeRect(id);
  if (rect) alignPoint([(rect[0] + rect[2]) / 2, (rect[1] + rect[3]) / 2], getViewportCenter());
}

function updatePinning() {
  const isPinned = getElement("pin").checked;
  graphPanel.classList.toggle("pinned", isPinned);
  document.documentElement.style.setProperty("--pinned-height", `${isPinned ? graphPanel.offsetHeight : 0}px`);
}

viewport.addEventListener("scroll", drawGraph);
viewport.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || (event.target === viewport && event.offsetX >= viewport.clientWidth)) return;
  if (event.target === viewport && event.offsetY >= viewport.clientHeight) return;
  // The card is read now, because a redraw replaces its element.
  const box = event.target.closest("[data-box]");
  const { clientX, clientY } = event;
  drag = { box, clientX, clientY, left: viewport.scrollLeft, top: viewport.scrollTop, hasMoved: false };
  viewport.setPointerCapture(event.pointerId);
});
viewport.addEventListener("pointermove", (event) => {
  if (!drag) return;
  const [deltaX, deltaY] = [event.clientX - drag.clientX, event.clientY - drag.clientY];
  drag.hasMoved ||= Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD;
  if (drag.hasMoved) viewport.scrollTo(drag.left - deltaX, drag.top - deltaY);
});
viewport.addEventListener("pointerup", () => {
  const box = drag && !drag.hasMoved && drag.box;
  // A stub stands for a node that is drawn elsewhere.
  if (box) navigateToNode(graph.boxNodes[box.dataset.box], { shouldCenter: Boolean(box.querySelector(".stub")) });
});
viewport.addEventListener("lostpointercapture", () => (drag = null));
viewport.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const stepCount = Math.min(Math.max(-event.deltaY / 40, -1), 1);
    setScale(scale * ZOOM_STEP ** stepCount, [event.clientX, event.clientY]);
  },
  { passive: false },
);
viewport.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (!ctrlKey && !metaKey && ["+", "=", "-"].includes(key)) setScale(scale * ZOOM_STEP ** (key === "-" ? -1 : 1));
});
getElement("zoom-in").onclick = () => setScale(scale * ZOOM_STEP);
getElement("zoom-out").onclick = () => setScale(scale / ZOOM_STEP);
getElement("fit").onclick = () => setScale(Math.min(viewport.clientWidth / (graph.size[0] + 2 * MARGIN + 1), 1));
getElement("pin").checked = matchMedia("(min-width: 901px) and (min-height: 600px)").matches;
getElement("pin").onchange = updatePinning;
updatePinning();
new ResizeObserver(() => {
  updatePinning();
  drawGraph();
}).observe(graphPanel);
