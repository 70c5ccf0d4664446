// Numbers as the page writes them. A figure that is missing or not finite is a dash.

function formatter(options) {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format(value).replace("-", "−") : "–");
}

export const whole = formatter({ maximumFractionDigits: 0 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const fourDigits = formatter({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
export const twoPlaces = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const percent = (share) => (share > 0 && share < 0.00005 ? "<0.01%" : `${twoPlaces(100 * share)}%`);

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  const [h, min, s] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  if (h > 0) return `${h} h ${min} min`;
  return min > 0 ? `${min} min ${s} s` : `${s} s`;
}

/** A sentence for a reply that covers only the start of its text, and otherwise nothing. */
export const cutNote = ({ tokens, total_tokens: total }) =>
  tokens.length < total ? ` These are the first ${whole(tokens.length)} of ${whole(total)} tokens.` : "";
