// Every chart has a plot and a readout under it. The readout is its legend, and follows the pointer or the arrow keys.
//
// A kind of chart gives uPlot's `data` and `options`, and may give an `xAxis` and a `draw`. It has `count` places to
// read: `position` and `pointedAt` map them to and from the plot, and `headers` and `cells` fill in the readout.
"use strict";

const CHART_KINDS = { steps: stepChart, paths: pathChart, bars: barChart };
const CHART_HEIGHT = 220;

function chartAxis(label, size) {
  const [font, lines] = ["12px system-ui, sans-serif", { stroke: "#eaeef2", width: 1 }];
  return { label, size, font, labelFont: font, labelSize: 16, stroke: "#57606a", grid: lines, ticks: { show: false } };
}

function readoutRows(chart, kind, place) {
  const header = make("tr", "", ...kind.headers(place).map((text) => make("th", "", text)));
  const rows = chart.series.map((series) => {
    const swatch = make("span", "swatch");
    swatch.style.background = series.colour;
    const cells = kind.cells(series, place).map((content) => make("td", "", ...content));
    return make("tr", "", make("th", "", swatch, series.name), ...cells);
  });
  return [header, ...rows];
}

/** The figure holds only its description until it is first shown, since a hidden one has no width. */
function drawChart(figure) {
  const chart = JSON.parse(figure.textContent);
  const kind = CHART_KINDS[chart.kind](chart);
  const [holder, readout] = [make("div", "plot"), make("table", "readout")];
  figure.replaceChildren(make("figcaption", "", chart.title), holder, readout);
  figure.classList.add(chart.kind);
  figure.tabIndex = 0;
  figure.ariaLabel = `${chart.title}. The arrow keys read its values.`;

  let current = null;
  function read(place) {
    if (place === current) return;
    current = place;
    readout.replaceChildren(...readoutRows(chart, kind, place));
  }

  function drawMore(plot) {
    plot.ctx.save();
    plot.ctx.setLineDash([]);
    kind.draw?.(plot);
    plot.ctx.restore();
  }

  const options = {
    ...kind.options,
    width: holder.clientWidth,
    height: CHART_HEIGHT,
    padding: [18, 14, 0, 0],
    legend: { show: false },
    axes: [{ ...chartAxis(chart.xLabel, 24), ...kind.xAxis }, chartAxis(chart.yLabel, 48)],
    hooks: { draw: [drawMore], setCursor: [(plot) => plot.cursor.left >= 0 && read(kind.pointedAt(plot))] },
  };
  const plot = new uPlot(options, kind.data, holder);
  read(kind.count - 1);

  new ResizeObserver(() => {
    const width = holder.clientWidth;
    if (width && width !== plot.width) requestAnimationFrame(() => plot.setSize({ width, height: CHART_HEIGHT }));
  }).observe(holder);

  figure.addEventListener("keydown", (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey || !kind.count) return;
    event.preventDefault();
    const place = Math.max(0, Math.min(kind.count - 1, current + move));
    const [x, y] = kind.position(place);
    plot.setCursor({ left: plot.valToPos(x, "x"), top: y === null ? 0 : plot.valToPos(y, "y") }, false);
    readout.ariaLive = "polite";
    read(place);
  });
}

function drawCharts(view) {
  for (const description of view.querySelectorAll(".chart > script")) drawChart(description.parentElement);
}
