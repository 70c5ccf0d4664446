// The choice of a layer and a head, which the attention and the neuron views share.

import { latestOnly } from "./api.js";
import { shaded, showAttention } from "./attention.js";
import { byId, element, report } from "./dom.js";
import { paint } from "./heatmap.js";
import { showNeurons } from "./neurons.js";

const [slider, heads] = [byId("layer-choice"), byId("heads")];
let subject = "";
// The slider goes through these, as a hybrid model's other layers have no attention.
let layers = [];

function headButton(head) {
  const input = element("input", { type: "radio", name: "head", value: head, "aria-label": `Head ${head}` });
  input.checked = head === 0;
  return element("label", {}, element("canvas"), input, element("span", { "aria-hidden": true }, `${head}`));
}

const load = latestOnly("inspect/layer", byId("layer"), (reply) => {
  // The buttons stay from one reply to the next, and so does the focus.
  if (heads.children.length === 0) heads.append(...reply.previews.map((_, head) => headButton(head)));
  reply.previews.forEach((preview, head) => paint(heads.children[head].firstChild, shaded(preview)));
  showAttention(reply);
  if (reply.firing) showNeurons(reply);
});

export function showLayer(text) {
  subject = text;
  const head = Number(heads.querySelector(":checked")?.value ?? 0);
  return load({ text, layer: layers[slider.valueAsNumber], head });
}

export function setUpLayers(numbers) {
  layers = numbers;
  slider.max = layers.length - 1;
  slider.oninput = () => (slider.ariaValueText = byId("layer-number").textContent = layers[slider.valueAsNumber]);
  slider.onchange = heads.onchange = () => {
    report();
    showLayer(subject).catch(report);
  };
  slider.oninput();
}
