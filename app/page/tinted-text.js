// A text whose tokens are tinted, and are chosen by pointer or by the arrow keys.

import { clamp, element, movedBy } from "./dom.js";
import { label, piecesOf } from "./tokens.js";

export class TintedText {
  #node;
  #onChoose;
  #pieces = [];
  #chosen = 0;

  /** `onChoose` gets the indices of the chosen token, or of the several that make up a character. */
  constructor(node, onChoose) {
    this.#node = node;
    this.#onChoose = onChoose;
    Object.assign(node, { role: "listbox", ariaOrientation: "horizontal", dir: "auto" });
    node.addEventListener("keydown", (event) => {
      this.#pieces[movedBy(event, this.#chosen, this.#pieces.length)]?.span.focus();
    });
  }

  show(tokens) {
    this.#chosen = 0;
    this.#pieces = piecesOf(tokens).map(({ text, indices }, at) => {
      const span = element("span", { role: "option", tabindex: -1, "aria-selected": false }, text);
      span.classList.toggle("line-end", /^\r?\n/.test(text));
      if (text.trim() === "") span.ariaLabel = label(tokens[indices[0]]);
      span.onfocus = span.onpointermove = () => this.#choose(at);
      return { span, indices };
    });
    this.#node.replaceChildren(...this.#pieces.map(({ span }) => span));
  }

  /** `heat` takes the indices of a piece's tokens to a number from −1 to 1. Those below 0 get the warm colour. */
  tint(heat) {
    for (const { span, indices } of this.#pieces) {
      const value = heat(indices) || 0;
      span.style.setProperty("--heat", clamp(Math.abs(value), 0, 1).toFixed(3));
      span.classList.toggle("warm", value < 0);
    }
  }

  /** Underlines a token, and makes it the one that Tab reaches. */
  mark(token) {
    this.#mark(this.#pieces.findIndex(({ indices }) => indices.includes(token)));
  }

  /** As if the user had. */
  choose(token) {
    this.mark(token);
    this.#choose(this.#chosen);
  }

  #mark(at) {
    Object.assign(this.#pieces[this.#chosen].span, { ariaSelected: "false", tabIndex: -1 });
    Object.assign(this.#pieces[at].span, { ariaSelected: "true", tabIndex: 0 });
    this.#chosen = at;
  }

  #choose(at) {
    this.#mark(at);
    this.#onChoose(this.#pieces[at].indices);
  }
}
