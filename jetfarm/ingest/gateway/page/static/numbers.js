// Numbers in words.

const format = (options) => new Intl.NumberFormat("en", options).format;
const cents = format({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const digits = format({ maximumSignificantDigits: 3 });
const rough = format({ maximumSignificantDigits: 2 });

export const NONE = "–";
export const count = format({ maximumFractionDigits: 0 });
export const compact = format({ notation: "compact", maximumSignificantDigits: 3 });
export const rate = (value) => (value < 10 ? rough(value) : count(value));
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const clock = (seconds, timeStyle = "short") => new Date(seconds * 1000).toLocaleTimeString([], { timeStyle });

export function money(text) {
  if (text === null) return NONE;
  return Number(text) >= 1 ? cents(Number(text)) : digits(Number(text));
}

export function duration(seconds) {
  if (seconds === null) return NONE;
  if (seconds < 1) return `${count(Math.max(seconds, 0) * 1000)}\u00a0ms`;
  if (seconds < 59.5) return `${rate(seconds)}\u00a0s`;
  if (seconds < 3570) return `${rate(seconds / 60)}\u00a0min`;
  return seconds < 172800 ? `${rate(seconds / 3600)}\u00a0h` : `${rate(seconds / 86400)}\u00a0days`;
}

export const ago = (seconds) => (seconds < 5 ? "just now" : `${duration(Math.round(seconds))} ago`);
