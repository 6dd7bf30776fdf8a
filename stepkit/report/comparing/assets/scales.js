// From values to pixels, and the round numbers that label an axis.

const LOG_RATIO = 100; // A chart starts on a logarithmic axis if most of its values span more than this.
const FAR = 1e5; // Pixels. Browsers draw nothing sensible beyond it.

/** The range of nine in ten of the sorted values. */
const bulkOf = (sorted) => [0.05, 0.95].map((share) => sorted[Math.round(share * (sorted.length - 1))]);

function suitsLog(sorted) {
  const [low, high] = bulkOf(sorted);
  return high / low > LOG_RATIO;
}

/** The ends of the sorted values without those far from the rest, so that a diverged run flattens no others. */
function usualRange(sorted) {
  const [low, high] = bulkOf(sorted);
  const reach = 10 * (high - low);
  const kept = reach > 0 ? sorted.filter((value) => value >= low - reach && value <= high + reach) : sorted;
  return [kept[0], kept.at(-1)];
}

/** Halves never overflow. */
function scale([low, high], [start, end], isLog = false) {
  const warp = isLog ? Math.log10 : (value) => value / 2;
  const [first, last] = [warp(low), warp(high)];
  return (value) => {
    const share = last > first ? (warp(value) - first) / (last - first) : 0.5;
    return Math.max(-FAR, Math.min(FAR, start + share * (end - start)));
  };
}

function linearTicks([low, high], most, leastStep = 0) {
  const rough = Math.max(high / most - low / most, leastStep);
  if (!(high > low && rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step - 1e-9);
  const ticks = Array.from({ length: most + 1 }, (_, index) => (first + index) * step);
  return ticks.filter((tick) => tick <= high + step * 1e-9);
}

function logTicks([low, high], most) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.floor(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, index) => first + index);
  const within = (ticks) => ticks.filter((tick) => tick >= low && tick <= high);
  const fine = within(powers.flatMap((power) => [1, 2, 5].map((factor) => Number(`${factor}e${power}`))));
  if (fine.length < 3) return linearTicks([low, high], most);
  if (fine.length <= most + 1) return fine;
  const stride = Math.ceil((last - first) / most);
  return within(powers.filter((power) => power % stride === 0).map((power) => Number(`1e${power}`)));
}
