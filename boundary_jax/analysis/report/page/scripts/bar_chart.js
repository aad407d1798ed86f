// A bar chart has one or two series, side by side in each category.
"use strict";

function barChart({ categories, series }) {
  const bars = series.map(({ colour }, number) => ({
    fill: colour,
    width: 0,
    points: { show: false },
    paths: uPlot.paths.bars({ size: [0.38], align: series.length > 1 ? 2 * number - 1 : 0 }),
  }));
  const places = [...categories.keys()];
  const ticks = (plot) => {
    const stride = Math.ceil((52 * places.length) / plot.width);
    return places.filter((place) => place % stride === 0);
  };
  return {
    data: [places, ...series.map(({ values }) => values)],
    options: {
      series: [{}, ...bars],
      scales: { x: { time: false, range: [-0.5, places.length - 0.5] }, y: { range: (_, low, high) => [0, 1.05 * high] } },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
    },
    xAxis: { splits: ticks, values: (_, shown) => shown.map((place) => categories[place]), grid: { show: false } },
    count: places.length,
    position: (place) => [place, null],
    pointedAt: (plot) => plot.cursor.idx,
    headers: (place) => [`${categories[place]} right`, "share"],
    cells: ({ values }, place) => [[exact(values[place])]],
  };
}
