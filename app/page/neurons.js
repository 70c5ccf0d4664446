// Which of a BDH head's neurons fire on which tokens.

import { byId } from "./dom.js";
import { cutNote, fourDigits, percent, whole } from "./format.js";
import { Heatmap, largestOf } from "./heatmap.js";
import { TintedText } from "./tinted-text.js";
import { label, quoted } from "./tokens.js";

const ROW_HEIGHT = 14;

let tokens = [];
let firing = null;
let rows = [];

const peakOf = (values) => values.indexOf(Math.max(...values));

function tintBy(values) {
  const largest = largestOf(values);
  text.tint((indices) => Math.max(...indices.map((index) => values[index])) / largest);
}

const text = new TintedText(byId("neurons-text"), (indices) => {
  const token = indices.at(-1);
  const count = firing.counts[token];
  map.mark(null, token);
  tintBy(firing.counts);
  const amount = `${whole(count)} of ${whole(firing.neurons)} neurons, ${percent(count / firing.neurons)}`;
  byId("neurons-readout").textContent = `${quoted(tokens[token])} fires ${amount}`;
});

const map = new Heatmap(byId("neurons-map"), (row, token) => {
  const { neuron, strengths } = rows[row];
  const verb = strengths[token] > 0 ? `fires at ${fourDigits(strengths[token])}` : "is silent";
  text.mark(token);
  tintBy(strengths);
  byId("neurons-readout").textContent = `Neuron ${neuron} ${verb} on ${quoted(tokens[token])}`;
});

export function showNeurons(reply) {
  ({ tokens, firing } = reply);
  // In the order of their strongest tokens, neurons that fire together lie together.
  rows = firing.telling.toSorted((a, b) => peakOf(a.strengths) - peakOf(b.strengths));
  const largest = largestOf(rows.map(({ strengths }) => strengths));
  const content = {
    grid: rows.map(({ strengths }) => strengths.map((strength) => strength / largest)),
    rowLabels: rows.map(({ neuron }) => `${neuron}`),
    columnLabels: tokens.map(label),
    rowHeight: ROW_HEIGHT,
  };
  map.show(rows.length > 0 ? content : null);
  text.show(tokens);
  text.choose(peakOf(firing.counts));
  byId("neurons-note").textContent =
    `The text is tinted by how many neurons each token fires. The rows are the ${rows.length} neurons whose firing ` +
    `varies most; choose one to tint the text by it alone.${cutNote(reply)}`;
}
