// Learns what the model is, and joins the views that suit it.

import { request } from "./api.js";
import { byId, element, report, submitByKey } from "./dom.js";
import { compact, counted, whole } from "./format.js";
import { setUpLayers, showLayer } from "./layer.js";
import { setUpPlayground } from "./playground.js";
import { showSurprise } from "./surprise.js";
import { setUpTabs } from "./tabs.js";
import { watchTraining } from "./training.js";

const LOADERS = { surprise: showSurprise, attention: showLayer, neurons: showLayer, training: watchTraining };

function introduce(name, model) {
  document.title = `${name} · whelp`;
  byId("name").textContent = name;
  const facts = [
    model.family,
    `${compact(model.parameters)} parameters`,
    counted(model.layers, "layer"),
    `context of ${whole(model.context)}`,
    `${model.precision} on ${model.device}`,
  ];
  byId("facts").replaceChildren(...facts.map((fact) => element("li", {}, fact)));
}

async function start() {
  const [model, { data: listed }] = await Promise.all([request("inspect/model"), request("v1/models")]);
  const name = listed[0].id;
  introduce(name, model);
  setUpLayers(model.attention_layers);

  const views = ["playground", "surprise"];
  if (model.attention_layers.length > 0) views.push("attention");
  if (model.has_neurons) views.push("neurons");
  if (model.is_run) views.push("training");

  const text = byId("text");
  let current = views[0];
  const load = (view) => {
    current = view;
    report();
    if (text.value !== "" || view === "training") LOADERS[view]?.(text.value).catch(report);
  };
  const open = setUpTabs(views, load);

  submitByKey(text);
  byId("subject").onsubmit = (event) => {
    event.preventDefault();
    load(current);
  };
  setUpPlayground(name, model, (generated) => {
    text.value = generated;
    open("surprise");
  });
}

start().catch((error) => {
  byId("name").textContent = "Not connected";
  report(error);
});
