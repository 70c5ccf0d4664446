// A run's loss curves and latest figures, which are fetched again for as long as they are in sight.

import { request } from "./api.js";
import { Chart } from "./chart.js";
import { byId, element, report } from "./dom.js";
import { compact, duration, fourDigits, whole } from "./format.js";

const PAUSE_MS = 1000;
/** A file that is slow to read is read less often. */
const PAUSE_OVER_WORK = 10;

let curves = { training: [], validation: [] };
let watching = false;

const chart = new Chart(byId("chart"), (step) => {
  const parts = ["training", "validation"].flatMap((name) => {
    const point = curves[name].find(([at]) => at === step);
    return point ? [`${name} loss ${fourDigits(point[1])}`] : [];
  });
  byId("chart-readout").textContent = `Step ${whole(step)}: ${parts.join(", ")}`;
});

function show({ training = [], validation = [], latest, best }) {
  curves = { training, validation };
  chart.show(training, validation);
  // A run that holds nothing out has only its training loss.
  byId("training").querySelector(".key .validation").hidden = validation.length === 0;
  const figures = {
    Step: whole(latest?.step),
    "Training loss": fourDigits(latest?.loss),
    ...(validation.length > 0 && { "Best validation": fourDigits(best?.val_loss) }),
    "Learning rate": latest?.lr?.toExponential(1) ?? "–",
    "Tokens/s": compact(latest?.tokens_per_s),
    Time: duration(latest?.elapsed_s),
  };
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  byId("figures").replaceChildren(...Object.entries(figures).map(entry));
}

export async function watchTraining() {
  if (watching) return;
  watching = true;
  let shown = null;
  while (!byId("training").hidden) {
    const start = performance.now();
    try {
      const reply = document.hidden ? null : await request("inspect/curves");
      if (reply && JSON.stringify(reply) !== shown) {
        shown = JSON.stringify(reply);
        report();
        show(reply);
      }
    } catch (error) {
      shown = null;
      report(error);
    }
    const pause = Math.max(PAUSE_MS, Math.min(PAUSE_OVER_WORK * (performance.now() - start), 30 * PAUSE_MS));
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  watching = false;
}
