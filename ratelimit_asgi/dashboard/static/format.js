// Formats numbers for display.

export const formatNumber = (count) => count.toLocaleString("en");

/** Return `count` as a percentage of `total`. Only exact values show as 0% or 100%. */
export function formatPercent(count, total) {
  const percent = (100 * count) / total;
  if (percent > 0 && percent < 0.1) return "under 0.1%";
  return percent > 99.9 && percent < 100 ? "over 99.9%" : `${+percent.toFixed(1)}%`;
}

/** Return `seconds` in the largest unit that occurs at least twice, rounded up. */
export function formatDuration(seconds) {
  const units = [[172800, 86400, "days"], [7200, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
  const [, unitSeconds, unit] = units.find(([minSeconds]) => seconds >= minSeconds);
  return `${Math.ceil(seconds / unitSeconds)} ${unit}`;
}
