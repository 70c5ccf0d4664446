// A text tinted by how unlikely each token was, beside what the model expected in its place.

import { latestOnly } from "./api.js";
import { byId, element } from "./dom.js";
import { counted, cutNote, fourDigits, percent, twoPlaces } from "./format.js";
import { TintedText } from "./tinted-text.js";
import { label } from "./tokens.js";

const DEEPEST_BITS = 16;

let tokens = [];
let described = null;

const isScored = (token) => token.logprob !== null;
const bitsOf = (token) => (isScored(token) ? Math.abs(token.logprob) / Math.LN2 : 0);
const totalBits = (some) => some.reduce((sum, token) => sum + bitsOf(token), 0);

function alternativeRow(alternative, actual) {
  const share = Math.exp(alternative.logprob);
  const name = element("th", { scope: "row" }, label(alternative));
  const row = element("tr", {}, name, element("td", {}, percent(share)));
  row.classList.toggle("actual", alternative.id === actual.id);
  row.style.setProperty("--share", `${100 * share}%`);
  return row;
}

function oddsOf(token) {
  const title = element("h2", {}, label(token));
  if (!isScored(token)) return element("div", {}, title, element("p", {}, "The first token has no score."));
  const figures = `${twoPlaces(bitsOf(token))} bits · ${percent(Math.exp(token.logprob))} likely`;
  const rows = token.alternatives.map((alternative) => alternativeRow(alternative, token));
  const table = element("table", {}, element("caption", {}, "The model expected"), element("tbody", {}, ...rows));
  return element("div", {}, title, element("p", {}, figures), table);
}

const text = new TintedText(byId("surprise-text"), (indices) => {
  if (indices !== described) byId("odds").replaceChildren(...indices.map((index) => oddsOf(tokens[index])));
  described = indices;
});

function summary(reply) {
  const scored = tokens.filter(isScored);
  if (scored.length === 0) return "A score takes at least 2 tokens.";
  const mean = totalBits(scored) / scored.length;
  const figures = [counted(tokens.length, "token"), `${twoPlaces(mean)} bits a token`];
  return `${figures.join(", ")}, perplexity ${fourDigits(2 ** mean)}.${cutNote(reply)}`;
}

const load = latestOnly("inspect/surprise", byId("surprise"), (reply) => {
  tokens = reply.tokens;
  text.show(tokens);
  text.tint((indices) => totalBits(indices.map((index) => tokens[index])) / DEEPEST_BITS);
  const bits = tokens.map(bitsOf);
  text.choose(bits.indexOf(Math.max(...bits)));
  byId("surprise-summary").textContent = summary(reply);
});

export const showSurprise = (subject) => load({ text: subject });
