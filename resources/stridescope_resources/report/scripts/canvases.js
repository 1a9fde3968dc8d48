// The memory map and the buffer map.

const memoryCanvas = getElement("memory-map");
let bufferMap = null;

function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return { context, width, height };
}

function drawMemoryMap() {
  if (!memoryCanvas) return;
  const { context, width, height } = prepareCanvas(memoryCanvas);
  const [scaleX, scaleY] = [width / memory.liveBytes.length, height / memory.arenaBytes];
  const colors = { blue: getColor("blue"), green: getColor("green") };
  for (const [nodeId, left, bottom, right, top, colorName] of memory.marks) {
    const [markWidth, markHeight] = [(right - left) * scaleX, (top - bottom) * scaleY];
    context.fillStyle = nodeId === selectedId ? getColor("text") : colors[colorName];
    context.fillRect(left * scaleX, height - top * scaleY, Math.max(markWidth - 1, 1), Math.max(markHeight - 1, 1));
  }
  memory.liveBytes.forEach((bytes, step) => {
    context.lineTo(step * scaleX, height - bytes * scaleY);
    context.lineTo((step + 1) * scaleX, height - bytes * scaleY);
  });
  Object.assign(context, { strokeStyle: getColor("orange"), lineWidth: 2 }).stroke();
}

function findMarkAt({ offsetX, offsetY, target }) {
  const x = (offsetX / target.clientWidth) * memory.liveBytes.length;
  const y = (1 - offsetY / target.clientHeight) * memory.arenaBytes;
  return memory.marks.find(([, left, bottom, right, top]) => left <= x && x < right && bottom <= y && y < top);
}

function drawCells(canvas, rows, colors, rowHeight, gap) {
  canvas.style.height = `${rows.length * rowHeight}px`;
  const { context, width } = prepareCanvas(canvas);
  rows.forEach((row, y) =>
    row.forEach((usage, x) => {
      const [left, right] = [x, x + 1].map((edge) => Math.round((edge * width) / row.length));
      context.fillStyle = colors[usage] ?? "transparent";
      context.fillRect(left, y * rowHeight, right - left - gap, rowHeight - gap);
    }),
  );
}

function drawBufferMap() {
  if (!bufferMap) return;
  const colors = bufferMap.colorNames.map(getColor);
  drawCells(getElement("strip"), bufferMap.strip, colors, 2, 0);
  drawCells(getElement("cells"), bufferMap.cells, colors, 10, 1);
}

function drawCanvases() {
  drawMemoryMap();
  drawBufferMap();
}

memoryCanvas?.addEventListener("click", (event) => {
  const mark = findMarkAt(event);
  if (mark) navigateToNode(mark[0]);
});
memoryCanvas?.addEventListener("mousemove", (event) => {
  const mark = findMarkAt(event);
  getElement("hovered-buffer").textContent = mark ? `${getNode(mark[0]).cells[0]}: ${mark[6]}` : "";
});
addEventListener("resize", drawCanvases);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCanvases);
