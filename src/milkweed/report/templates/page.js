// Draws the charts of the view that the address names. Those on the job's clock share a zoom, and
// the readers that are hidden; linked_charts.py says what their `meta` holds.
const LEAST_LANE = 13; // pixels, for a label
const LANES_HEIGHT = { usual: 640, most: 128 * LEAST_LANE };
const AROUND_LANES = 80; // pixels, for the axis and the legend
const LABEL_PIXELS = 7; // for a letter
const darkTheme = matchMedia("(prefers-color-scheme: dark)");

const sum = (values) => values.reduce((total, value) => total + value, 0);
const COMBINE = {
  sum,
  mean: (values) => sum(values) / values.length,
  highest: (values) => Math.max(...values),
};

// A series with only the readers that are not hidden. `lanes` gives each of those its place.
function narrowed({ meta, ...series }, hidden, lanes, names) {
  const kept = (values) => values.filter((_, at) => !hidden.has(meta.readers[at]));
  if (meta.combine === "dots") {
    const y = series.y.map((height, at) => height + lanes.get(meta.readers[at]));
    return { ...series, x: kept(series.x), y: kept(y), text: kept(series.text) };
  }
  const rows = kept(meta.rows);
  if (meta.combine === "rows") {
    const text = kept(meta.readers).map((reader) => series.x.map(() => names[reader]));
    return { ...series, y: [...lanes.values()], z: rows, text };
  }
  const y = series.x.map((_, at) => {
    const known = rows.map((row) => row[at]).filter((value) => value !== null);
    return known.length ? COMBINE[meta.combine](known) : null;
  });
  return { ...series, y };
}

function cut(name, pixels) {
  const letters = Math.floor(pixels / LABEL_PIXELS);
  const parts = name.match(/&\w+;|./gsu) ?? [];
  return parts.length > letters ? `…${parts.slice(1 - letters).join("")}` : name;
}

// Labels are cut to a third of the chart's width, and thinned where lanes are too low for them.
function layOutLanes(layout, lanes, width) {
  const { names, pixels } = layout.meta.lanes;
  const count = Math.max(lanes.size, 1);
  const wanted = Math.max(Math.min(pixels * count, LANES_HEIGHT.usual), LEAST_LANE * count);
  const height = Math.min(wanted, LANES_HEIGHT.most);
  const every = Math.ceil((LEAST_LANE * count) / height);
  const labelled = [...lanes].filter(([, lane]) => lane % every === 0);
  layout.height = height + AROUND_LANES;
  Object.assign(layout.yaxis, {
    range: [count - 0.5, -0.5],
    showgrid: false,
    tickvals: labelled.map(([, lane]) => lane),
    ticktext: labelled.map(([reader]) => cut(names[reader], width / 3)),
    tickfont: { size: 11 },
    minor: { showgrid: every === 1, tickvals: [...lanes.values()].map((lane) => lane + 0.5) },
  });
}

class View {
  zoom = null;
  hidden = new Set();

  constructor(element) {
    this.element = element;
    this.buttons = [...element.querySelectorAll(".readers button")];
    this.reset = element.querySelector(".reset");
    this.charts = [...element.querySelectorAll(".chart > script")].map((source) => {
      const chart = { element: source.parentElement, figure: JSON.parse(source.textContent) };
      source.remove();
      return { ...chart, isLinked: Boolean(chart.figure.layout.meta?.linked) };
    });
    this.buttons.forEach((button, reader) => {
      button.onclick = (click) => this.toggle(reader, click.shiftKey);
    });
    this.reset?.addEventListener("click", () => this.change(null, new Set()));
  }

  toggle(reader, alone) {
    const hidden = new Set(alone ? this.buttons.keys() : this.hidden);
    if (!hidden.delete(reader)) hidden.add(reader);
    this.change(this.zoom, hidden);
  }

  change(zoom, hidden) {
    Object.assign(this, { zoom, hidden });
    this.buttons.forEach((button, reader) => (button.ariaPressed = !hidden.has(reader)));
    this.reset.disabled = !zoom && !hidden.size;
    for (const chart of this.charts) if (chart.isLinked) this.draw(chart);
  }

  draw(chart) {
    let { data, layout } = structuredClone(chart.figure);
    const colour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
    layout.font = { color: colour("--soft") };
    layout.hoverlabel = { bgcolor: colour("--card"), font: { color: colour("--ink") } };
    if (chart.isLinked) {
      const names = layout.meta.lanes?.names ?? [];
      const shown = [...names.keys()].filter((reader) => !this.hidden.has(reader));
      const lanes = new Map(shown.map((reader, lane) => [reader, lane]));
      data = data.map((series) => narrowed(series, this.hidden, lanes, names));
      if (layout.meta.lanes) layOutLanes(layout, lanes, chart.element.clientWidth);
      if (this.zoom) layout.xaxis.range = [...this.zoom];
    }
    if (layout.meta?.runs) {
      layout.yaxis.ticktext = layout.yaxis.ticktext.map((name) => cut(name, chart.element.clientWidth / 4));
    }
    chart.element.style.height = `${layout.height}px`;
    const isNew = !chart.element.on;
    const options = { responsive: true, displayModeBar: false, doubleClick: "autosize", showTips: false };
    Plotly.react(chart.element, data, layout, options);
    if (isNew && chart.isLinked) {
      chart.element.on("plotly_relayout", (change) => {
        if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
        const axis = chart.element.layout.xaxis;
        this.change(axis.autorange ? null : [...axis.range], this.hidden);
      });
    }
  }
}

const views = [...document.querySelectorAll("main")].map((element) => new View(element));

function show() {
  const chosen = views.find((view) => `#${view.element.id}` === location.hash) ?? views[0];
  for (const view of views) view.element.hidden = view !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${chosen.element.id}` ? "page" : null;
  }
  for (const chart of chosen.charts) chosen.draw(chart);
}
addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
});
darkTheme.addEventListener("change", show);
show();
