// A step chart has lines over training steps, with circles for validations and a dashed line at each stage switch.
"use strict";

function stepChart({ steps, series, switches }) {
  const validated = series.some((line) => line.validation);
  const lines = series.flatMap(({ colour, values, smoothed, validation = [] }) => [
    [values, { stroke: `${colour}40`, points: { show: false } }],
    [smoothed, { stroke: colour, width: 2, points: { show: steps.length < 4, fill: colour } }],
    [
      steps.map((_, place) => validation[place] ?? null),
      { stroke: colour, paths: () => null, points: { show: true, size: 7, width: 1.5, fill: "#fff" } },
    ],
  ]);

  function drawSwitches(plot) {
    const { ctx, bbox } = plot;
    ctx.font = `${12 * uPlot.pxRatio}px system-ui, sans-serif`;
    ctx.textAlign = "left";
    ctx.textBaseline = "bottom";
    ctx.lineWidth = uPlot.pxRatio;
    ctx.setLineDash([4 * uPlot.pxRatio, 3 * uPlot.pxRatio]);
    const alike = switches.every(({ step }) => step === switches[0].step);
    let free = 0; // The next label starts here at the earliest.
    for (const { step, colour } of switches.toSorted((a, b) => a.step - b.step)) {
      const x = plot.valToPos(step - 0.5, "x", true);
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.strokeStyle = ctx.fillStyle = colour;
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      if (alike && free) continue;
      const label = alike ? `stage 2 from step ${step}` : `${step} `;
      const { width } = ctx.measureText(label);
      const start = Math.max(free, Math.min(x, bbox.left + bbox.width - width));
      ctx.fillText(label, start, bbox.top - 2);
      free = start + width;
    }
  }

  /** Validations are too rare to point at exactly, so the readout gives the nearest. */
  function nearestValidation(values, place) {
    const places = [...values.keys()].filter((other) => values[other] !== null);
    const [nearest] = places.sort((a, b) => Math.abs(a - place) - Math.abs(b - place));
    if (nearest === undefined) return [exact(null)];
    return [exact(values[nearest]), nearest === place ? "" : make("small", "", `at ${steps[nearest]}`)];
  }

  return {
    data: [steps, ...lines.map(([values]) => values)],
    options: {
      series: [{}, ...lines.map(([, style]) => style)],
      scales: {
        x: { time: false, range: (_, low, high) => (low < high ? [low, high] : [low - 1, low + 1]) },
        // Left to itself, uPlot would give a line at 0 an axis up to 100.
        y: { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) },
      },
      cursor: { y: false, points: { show: false } },
    },
    xAxis: { incrs: [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]) },
    draw: drawSwitches,
    count: steps.length,
    position: (place) => [steps[place], null],
    pointedAt: (plot) => plot.cursor.idx,
    headers: (place) => [`step ${steps[place]}`, ...(validated ? ["training", "validation"] : ["value"])],
    cells: (line, place) => [[exact(line.values[place])], ...(validated ? [nearestValidation(line.validation, place)] : [])],
  };
}
