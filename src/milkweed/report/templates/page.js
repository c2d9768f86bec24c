// Draws the charts of the view that the address names, and fits its tables to the window. The charts
// over time share a zoom and the hidden readers. linked_charts.py says what their `meta` holds.
const LEAST_LANE = 15; // A label needs this many pixels of height.
const LANES_HEIGHT = { usual: 640, most: 128 * LEAST_LANE };
const MARGIN = { l: 50, r: 24, t: 20, b: 28 };
const LETTER_PIXELS = 7;
const TICK_PIXELS = 80;
const LEAST_SWIPE = 30; // A finger that moves fewer pixels sideways has only tapped.
const FIRST_ROWS = 12; // A longer table shows only these and its last two, until it is unfolded.
const darkTheme = matchMedia("(prefers-color-scheme: dark)");

const sum = (values) => values.reduce((total, value) => total + value, 0);
const COMBINE = {
  sum,
  mean: (values) => sum(values) / values.length,
  highest: (values) => Math.max(...values),
};

// Returns the series without the hidden readers. `lanes` gives each of the others its place.
function narrowed({ meta, ...series }, hidden, lanes, names) {
  if (!meta) return series;
  const kept = (values) => values.filter((_, at) => !hidden.has(meta.readers[at]));
  if (meta.combine === "bars") return { ...series, x: kept(series.x), y: kept(series.y) };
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

// Returns as much of the end of a name as fits. An escaped letter is kept whole.
function cut(name, pixels) {
  const letters = Math.floor(pixels / LETTER_PIXELS);
  const parts = name.match(/&\w+;|./gsu) ?? [];
  return parts.length > letters ? `…${parts.slice(1 - letters).join("")}` : name;
}

// Gives each reader a lane. Labels are cut to the margin, and thinned where the lanes are too low.
function layOutLanes(layout, lanes) {
  const { names, lane: pixels } = layout.meta;
  const count = Math.max(lanes.size, 1);
  const wanted = Math.max(Math.min(pixels * count, LANES_HEIGHT.usual), LEAST_LANE * count);
  const height = Math.min(wanted, LANES_HEIGHT.most);
  const every = Math.ceil((LEAST_LANE * count) / height);
  const labelled = [...lanes].filter(([, lane]) => lane % every === 0);
  layout.height = height + MARGIN.t + MARGIN.b;
  Object.assign(layout.yaxis, {
    range: [count - 0.5, -0.5],
    showgrid: false,
    tickvals: labelled.map(([, lane]) => lane),
    ticktext: labelled.map(([reader]) => cut(names[reader], layout.margin.l - 4)),
    tickfont: { size: 11 },
    minor: { showgrid: every === 1, tickvals: [...lanes.values()].map((lane) => lane + 0.5) },
  });
}

// Returns a title for each epoch that is in view, as long as there is room for above it.
function epochTitles(epochs, [from, to], pixels) {
  return epochs.flatMap(([start, end], at) => {
    const [left, right] = [Math.max(start, from), Math.min(end, to)];
    const letters = (((right - left) / (to - from)) * pixels) / LETTER_PIXELS - 1;
    const text = [`epoch ${at + 1}`, `${at + 1}`].find((title) => title.length <= letters);
    const place = { x: (left + right) / 2, y: 1, yref: "paper", yanchor: "bottom" };
    return text ? [{ text, showarrow: false, ...place }] : [];
  });
}

function prepareTable(table) {
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) for (const cell of row.cells) cell.dataset.heading = headings[cell.cellIndex];
  const folded = rows.slice(FIRST_ROWS, -2);
  if (folded.length < FIRST_ROWS) return;
  const button = document.createElement("button");
  button.textContent = `Show ${folded.length} more rows`;
  const gap = table.tBodies[0].insertRow(FIRST_ROWS);
  gap.insertCell().append(button);
  for (const row of folded) row.hidden = true;
  button.onclick = () => {
    for (const row of folded) row.hidden = false;
    gap.remove();
    fitTable(table);
  };
}

function fitTable(table) {
  const box = table.parentElement;
  box.classList.remove("stacked");
  box.classList.toggle("stacked", table.offsetWidth > box.clientWidth);
}

class View {
  zoom = null;
  hidden = new Set();

  constructor(element) {
    this.element = element;
    this.buttons = [...element.querySelectorAll(".readers button")];
    this.reset = element.querySelector(".reset");
    this.tables = [...element.querySelectorAll("table")];
    this.tables.forEach(prepareTable);
    this.charts = [...element.querySelectorAll(".chart > script")].map((source) => {
      const chart = { element: source.parentElement, figure: JSON.parse(source.textContent) };
      source.remove();
      return { ...chart, isOverTime: Boolean(chart.figure.layout.meta?.whole) };
    });
    const names = this.charts.flatMap((chart) => chart.figure.layout.meta?.names ?? []);
    this.longestName = names.reduce((most, name) => Math.max(most, name.length), 0);
    for (const chart of this.charts) this.takeTouches(chart);
    this.buttons.forEach((button, reader) => {
      button.onclick = (click) => this.toggle(reader, click.shiftKey);
    });
    for (const button of element.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.change(JSON.parse(button.dataset.zoom), this.hidden);
    }
    this.reset?.addEventListener("click", () => this.change(null, new Set()));
  }

  // Plotly takes every touch for a drag, which stops the page from scrolling. So it is shown none.
  // The browser cancels a pointer that scrolls; one that comes up has moved sideways, and zooms.
  takeTouches({ element, isOverTime }) {
    element.addEventListener("touchstart", (touch) => touch.stopPropagation(), { capture: true, passive: true });
    if (!isOverTime) return;
    let down = null;
    element.addEventListener("pointerdown", (pointer) => (down = pointer));
    element.addEventListener("pointerup", (up) => {
      if (up.pointerType !== "touch" || up.pointerId !== down?.pointerId) return;
      if (Math.abs(up.x - down.x) < Math.max(LEAST_SWIPE, Math.abs(up.y - down.y))) return;
      const area = element.querySelector(".nsewdrag").getBoundingClientRect();
      const [from, to] = element.layout.xaxis.range;
      const time = (x) => from + ((to - from) * (x - area.left)) / area.width;
      this.change([time(Math.min(down.x, up.x)), time(Math.max(down.x, up.x))], this.hidden);
    });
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
    for (const chart of this.charts) if (chart.element.closest(".over-time")) this.draw(chart);
  }

  // Every chart over time gets the same range and margins, so one moment lies on one vertical line.
  layOutTime(layout, width) {
    const left = Math.max(MARGIN.l, Math.min(LETTER_PIXELS * (this.longestName + 1), width / 3));
    const pixels = width - left - MARGIN.r;
    const range = [...(this.zoom ?? layout.meta.whole)];
    layout.margin = { ...MARGIN, l: left };
    layout.xaxis = { ...layout.xaxis, range, automargin: false, nticks: 1 + Math.floor(pixels / TICK_PIXELS) };
    layout.yaxis = { ...layout.yaxis, automargin: false };
    layout.annotations = epochTitles(layout.meta.epochs, range, pixels);
  }

  draw(chart) {
    const { data, layout } = structuredClone(chart.figure);
    const colour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
    layout.font = { color: colour("--soft") };
    layout.hoverlabel = { bgcolor: colour("--card"), font: { color: colour("--ink") } };
    layout.width = chart.element.clientWidth;
    const names = layout.meta?.names ?? [];
    const shown = [...names.keys()].filter((reader) => !this.hidden.has(reader));
    const lanes = new Map(shown.map((reader, lane) => [reader, lane]));
    if (chart.isOverTime) this.layOutTime(layout, layout.width);
    if (layout.meta?.lane) layOutLanes(layout, lanes);
    if (layout.meta?.runs) layout.yaxis.ticktext = layout.yaxis.ticktext.map((name) => cut(name, layout.width / 4));
    chart.element.style.height = `${layout.height}px`;
    const isNew = !chart.element.on;
    const series = data.map((each) => narrowed(each, this.hidden, lanes, names));
    Plotly.react(chart.element, series, layout, { displayModeBar: false, doubleClick: "autosize", showTips: false });
    if (isNew && chart.isOverTime) {
      chart.element.on("plotly_relayout", (change) => {
        if (!Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
        const axis = chart.element.layout.xaxis;
        this.change(axis.autorange ? null : [...axis.range], this.hidden);
      });
    }
  }
}

const views = [...document.querySelectorAll("main")].map((element) => new View(element));
let width;

function show() {
  const chosen = views.find((view) => `#${view.element.id}` === location.hash) ?? views[0];
  for (const view of views) view.element.hidden = view !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${chosen.element.id}` ? "page" : null;
  }
  width = document.body.clientWidth;
  chosen.tables.forEach(fitTable);
  for (const chart of chosen.charts) chosen.draw(chart);
}
// A phone's height changes with every scroll, so only a new width redraws the page.
addEventListener("resize", () => width === document.body.clientWidth || show());
addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
});
darkTheme.addEventListener("change", show);
show();
