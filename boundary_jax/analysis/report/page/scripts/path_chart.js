// A path chart joins each series' points in their order. A path may double back, so it is drawn here and not by uPlot.
"use strict";

function pathChart({ series, xLabel, yLabel, noteLabel, diagonal }) {
  const points = series.flatMap((path) => path.points.map(([x, y, note]) => ({ path, x, y, note })));

  function range(axis) {
    const values = diagonal || !points.length ? [0, 1] : points.map((point) => point[axis]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    const margin = 0.04 * (high - low) || 0.05;
    return [low - margin, high + margin];
  }

  function drawPaths(plot) {
    const { ctx } = plot;
    const pixel = ([x, y]) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)];
    const stroke = (colour, corners) => {
      ctx.strokeStyle = ctx.fillStyle = colour;
      ctx.beginPath();
      for (const corner of corners) ctx.lineTo(...pixel(corner));
      ctx.stroke();
    };
    ctx.lineWidth = 1.5 * uPlot.pxRatio;
    if (diagonal) stroke("#afb8c1", [[0, 0], [1, 1]]);
    for (const path of series) {
      stroke(path.colour, path.points);
      if (path.points.length > 30) continue;
      for (const point of path.points) {
        const radius = path.arrives && point === path.points.at(-1) ? 6 : 2.5;
        ctx.beginPath();
        ctx.arc(...pixel(point), radius * uPlot.pxRatio, 0, 2 * Math.PI);
        ctx.fill();
      }
    }
  }

  function pointedAt(plot) {
    const { left, top } = plot.cursor;
    const distances = points.map(({ x, y }) => Math.hypot(plot.valToPos(x, "x") - left, plot.valToPos(y, "y") - top));
    return distances.lastIndexOf(Math.min(...distances));
  }

  /** A series other than the chosen point's gives its last point. */
  function cells(path, place) {
    const chosen = points[place]?.path === path ? points[place] : points.findLast((point) => point.path === path);
    return chosen ? [[exact(chosen.x)], [exact(chosen.y)], [chosen.note]] : [];
  }

  return {
    data: [range("x"), range("y")],
    options: {
      series: [{}, { paths: () => null, points: { show: false } }],
      scales: { x: { time: false, range: range("x") }, y: { range: range("y") } },
      cursor: { drag: { x: false }, points: { show: false } },
    },
    draw: drawPaths,
    count: points.length,
    position: (place) => [points[place].x, points[place].y],
    pointedAt,
    headers: () => ["", xLabel, yLabel, noteLabel],
    cells,
  };
}
