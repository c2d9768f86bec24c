// Shows the view that the address names, and draws its charts the first time.
function show() {
  const views = [...document.querySelectorAll("main")];
  const chosen = views.find((view) => `#${view.id}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${chosen.id}` ? "page" : null;
  }
  for (const source of chosen.querySelectorAll(".chart > script")) {
    const chart = source.parentElement;
    const { data, layout } = JSON.parse(source.textContent);
    source.remove();
    Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
  }
  scrollTo(0, 0);
}
addEventListener("hashchange", show);
show();
