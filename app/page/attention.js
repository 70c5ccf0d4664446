// One head's attention: as a map, and for the chosen token as a tint on the text.

import { byId } from "./dom.js";
import { cutNote, fourDigits, percent } from "./format.js";
import { Heatmap, largestOf } from "./heatmap.js";
import { TintedText } from "./tinted-text.js";
import { label, quoted } from "./tokens.js";

const SOFTMAX_NOTE = "Each row is a token, and shows how it shares its attention among itself and those before it.";
const LINEAR_NOTE =
  "Each row is a token, and shows its score for each one before it. " +
  "BDH has no softmax: blue adds, and orange subtracts.";

let trace = null;
let chosen = 0;

/** Scores as a grid. The square root lets small ones show beside the largest. */
export function shaded(scores) {
  const largest = largestOf(scores);
  return scores.map((row) => row.map((score) => Math.sign(score) * Math.sqrt(Math.abs(score) / largest)));
}

function describe(row, column) {
  chosen = row;
  const scores = trace.attention[row];
  const [shades] = shaded([scores]);
  text.tint((indices) => indices.reduce((sum, index) => sum + (shades[index] ?? 0), 0));
  const [from, to] = [row, column].map((index) => quoted(trace.tokens[index]));
  byId("attention-readout").textContent = trace.firing
    ? `${from} gives ${to} a score of ${fourDigits(scores[column])}`
    : `${from} gives ${to} ${percent(scores[column])} of its attention`;
}

const text = new TintedText(byId("attention-text"), (indices) => {
  const row = indices.at(-1);
  const sizes = trace.attention[row].map(Math.abs);
  const strongest = sizes.indexOf(Math.max(...sizes));
  map.mark(row, strongest);
  describe(row, strongest);
});

const map = new Heatmap(byId("attention-map"), (row, column) => {
  text.mark(row);
  describe(row, column);
});

export function showAttention(reply) {
  const labels = reply.tokens.map(label);
  if (labels.length !== trace?.tokens.length) chosen = labels.length - 1;
  trace = reply;
  map.show({ grid: shaded(trace.attention), rowLabels: labels, columnLabels: labels });
  text.show(trace.tokens);
  text.choose(chosen);
  byId("attention-note").textContent = (trace.firing ? LINEAR_NOTE : SOFTMAX_NOTE) + cutNote(trace);
}
