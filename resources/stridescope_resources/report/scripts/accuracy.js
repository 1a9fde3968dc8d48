// The SQNR plot, whose points follow and set the selection. A report without an accuracy analysis has none.

const sqnrPoints = document.querySelectorAll("#sqnr-plot [data-node]");

function showSelectionInSqnrPlot() {
  for (const point of sqnrPoints) point.classList.toggle("selected", point.dataset.node === selectedId);
}

getElement("sqnr-plot")?.addEventListener("click", ({ target }) => {
  if (getNode(target.dataset.node)) navigateToNode(target.dataset.node, { shouldScrollPage: false });
});
