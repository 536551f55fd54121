// Line charts of the last two minutes, in SVG.

export const WINDOW_SECONDS = 120;

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Each of `series` is a list of unbroken runs, and a run is a list of [seconds before now, value].
export function drawChart(svg, series, unit) {
  const [left, right, top, bottom] = [58, svg.clientWidth - 2, 16, svg.clientHeight - 20];
  const ceiling = unit.ceiling(Math.max(0, ...series.flat(2).map(([, value]) => value)));
  const x = (ago) => right - ((right - left) * ago) / WINDOW_SECONDS;
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;
  const parts = [];
  for (const value of [0, ceiling / 2, ceiling]) {
    parts.push(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, unit.format(value)));
  }
  for (const [ago, anchor] of [[WINDOW_SECONDS, "start"], [WINDOW_SECONDS / 2, "middle"], [0, "end"]]) {
    parts.push(shape("text", { x: x(ago), y: bottom + 16, "text-anchor": anchor }, ago ? `${ago / 60} min ago` : "now"));
  }
  series.forEach((runs, n) => {
    for (const run of runs.filter((run) => run.length)) {
      // A line needs two points, so a lone one is given twice and becomes a dot.
      const points = [...run, run.at(-1)].map(([ago, value]) => `${x(ago)},${y(value)}`).join(" ");
      const floor = `${x(run.at(-1)[0])},${bottom} ${x(run[0][0])},${bottom}`;
      parts.push(shape("polygon", { class: `series-${n}`, points: `${points} ${floor}` }));
      parts.push(shape("polyline", { class: `series-${n}`, points }));
    }
  });
  svg.replaceChildren(...parts);
}
