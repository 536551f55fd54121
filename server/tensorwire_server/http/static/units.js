// Sizes, counts and ages, as text.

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

export const BYTES = units(1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
export const COUNT = units(1000, ["", "k", "M", "G", "T"]);

export function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => seconds >= n) ?? [1, "s"];
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}

export const whole = (n) => n.toLocaleString("en");
export const counted = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
