// Losses against steps, in SVG, with a cursor that follows the pointer or the arrow keys.

import { movedBy, svgElement } from "./dom.js";
import { whole } from "./format.js";

const MARGIN = { top: 10, right: 20, bottom: 26, left: 44 };
const MOST_DOTS = 60;

/** An axis over [least, most], with about `count` round ticks that are at least `finest` apart. */
function axis(least, most, count, finest) {
  const rough = Math.max((most - least) / count, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(least / gap);
  const last = Math.max(Math.ceil(most / gap), first + 1);
  const ticks = Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
  const places = Math.max(0, -Math.floor(Math.log10(gap)));
  return { ticks, places, share: (value) => (value / gap - first) / (last - first) };
}

/** A loss that was not finite leaves a gap. */
function outline(points, x, y) {
  const commands = points.map(([step, loss], index) => {
    if (loss === null) return "";
    const place = `${x(step).toFixed(1)} ${y(loss).toFixed(1)}`;
    return Number.isFinite(points[index - 1]?.[1]) ? `L${place}` : `M${place}h0`;
  });
  return commands.join("");
}

export class Chart {
  #svg;
  #onChoose;
  #curves = { training: [], validation: [] };
  #steps = [];
  #chosen = null;
  #x = null;
  #cursor = svgElement("line", { class: "cursor", visibility: "hidden" });

  /** `onChoose` gets a step that one of the curves has. */
  constructor(svg, onChoose) {
    this.#svg = svg;
    this.#onChoose = onChoose;
    svg.onpointermove = svg.onpointerdown = ({ clientX }) => {
      if (!this.#x) return;
      const at = clientX - svg.getBoundingClientRect().left;
      const distances = this.#steps.map((step) => Math.abs(this.#x(step) - at));
      this.#choose(distances.indexOf(Math.min(...distances)));
    };
    svg.onkeydown = (event) => {
      const index = this.#steps.findLastIndex((step) => step <= (this.#chosen ?? Infinity));
      this.#choose(movedBy(event, index, this.#steps.length));
    };
    new ResizeObserver(() => this.#draw()).observe(svg);
  }

  /** Each curve is a list of [step, loss]. */
  show(training, validation) {
    this.#curves = { training, validation };
    this.#steps = [...new Set([...training, ...validation].map(([step]) => step))].sort((a, b) => a - b);
    this.#draw();
  }

  #choose(index) {
    if (this.#steps[index] === undefined) return;
    this.#chosen = this.#steps[index];
    this.#placeCursor();
    this.#onChoose(this.#chosen);
  }

  #placeCursor() {
    if (this.#chosen === null || !this.#x) return;
    this.#cursor.setAttribute("transform", `translate(${this.#x(this.#chosen)})`);
    this.#cursor.removeAttribute("visibility");
  }

  #draw() {
    const { width, height } = this.#svg.getBoundingClientRect();
    const { training, validation } = this.#curves;
    const losses = [...training, ...validation].map(([, loss]) => loss).filter(Number.isFinite);
    if (width === 0 || losses.length === 0) return this.#svg.replaceChildren();

    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const across = axis(0, this.#steps.at(-1), width / 90, 1);
    const up = axis(Math.min(...losses), Math.max(...losses), height / 45, 0.001);
    const x = (this.#x = (step) => MARGIN.left + across.share(step) * (right - MARGIN.left));
    const y = (loss) => bottom - up.share(loss) * (bottom - MARGIN.top);
    const text = (words, at, anchor) => svgElement("text", { ...at, "text-anchor": anchor }, words);
    const dots = validation.length <= MOST_DOTS ? validation.filter(([, loss]) => loss !== null) : [];

    this.#cursor.setAttribute("y2", bottom);
    this.#placeCursor();
    this.#svg.replaceChildren(
      ...up.ticks.map((loss) => svgElement("line", { x1: MARGIN.left, x2: right, y1: y(loss), y2: y(loss) })),
      ...up.ticks.map((loss) => text(loss.toFixed(up.places), { x: MARGIN.left - 8, y: y(loss) + 4 }, "end")),
      ...across.ticks.map((step) => text(whole(step), { x: x(step), y: height - 6 }, "middle")),
      svgElement("path", { class: "training", d: outline(training, x, y) }),
      svgElement("path", { class: "validation", d: outline(validation, x, y) }),
      ...dots.map(([step, loss]) => svgElement("circle", { class: "validation", cx: x(step), cy: y(loss), r: 3 })),
      this.#cursor,
    );
  }
}
