// Line charts of the last two minutes, in SVG, and the units of their axes.
"use strict";

const WINDOW_SECONDS = 120;

function units(base, names) {
  const exponent = (n) => Math.max(0, Math.min(names.length - 1, Math.floor(Math.log2(n) / Math.log2(base) + 1e-9)));
  return {
    format(n) {
      const e = exponent(n);
      return (n / base ** e).toFixed(e ? 1 : 0).replace(/\.0$/, "") + names[e];
    },
    // A top for the axis whose half is a round number too.
    ceiling(n) {
      const unit = base ** exponent(n);
      return unit * [2, 4, 6, 10, 20, 40, 60, 100, 200, 400, 600, base, Math.ceil(n / unit)].find((m) => m * unit >= n);
    },
  };
}

const BYTES = units(1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
const COUNT = units(1000, ["", "k", "M", "G", "T"]);

function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Each of `series` is a list of [seconds before now, value].
function drawChart(svg, series, unit) {
  const [left, right, top, bottom] = [58, svg.clientWidth - 2, 8, svg.clientHeight - 20];
  const ceiling = unit.ceiling(Math.max(0, ...series.flat().map(([, value]) => value)));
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
  series.forEach((samples, n) => {
    if (!samples.length) return;
    const points = samples.map(([ago, value]) => `${x(ago)},${y(value)}`).join(" ");
    const floor = `${x(samples.at(-1)[0])},${bottom} ${x(samples[0][0])},${bottom}`;
    parts.push(shape("polygon", { class: `series-${n}`, points: `${points} ${floor}` }));
    parts.push(shape("polyline", { class: `series-${n}`, points }));
  });
  svg.replaceChildren(...parts);
}
