"use strict";
// Text from a model is set as textContent. Only markup that the exporter has escaped is set as innerHTML.

const getElement = (id) => document.getElementById(id);
const getColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const { columns, nodes, memory, paddingPattern, totalTimeUs } = JSON.parse(getElement("table-data").textContent);
const nodeIndices = new Map(nodes.map((node, index) => [node.id, index]));
const getNode = (id) => nodes[nodeIndices.get(id)];
let selectedId = null;

async function decompressData(name) {
  const text = atob(getElement(`${name}-data`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function appendElement(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey || event.shiftKey;
