// Formatting of values for display.

export function formatPercent(fraction) {
  if (fraction < 0.005) return "<1%";
  return `${Math.round(100 * fraction)}%`;
}

export function formatKilometers(meters) {
  return `${(meters / 1000).toFixed(1)} km`;
}

/** Return the number of minutes without a unit. Durations under two minutes get one decimal. */
export function formatMinutes(seconds) {
  const decimalCount = seconds < 120 ? 1 : 0;
  return (seconds / 60).toFixed(decimalCount);
}

export function formatCount(count, singular, plural) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}

export function capitalizeText(text) {
  return text[0].toUpperCase() + text.slice(1);
}
