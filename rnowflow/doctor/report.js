// Text from runs only ever becomes text nodes.
const runs = JSON.parse(document.getElementById("runs").textContent);
const COLOURS = ["#2f6fde", "#e07b00", "#1a9870", "#a14fc9", "#c9a400", "#7d8590"];
const SVG_TAGS = new Set(["svg", "line", "polyline", "rect", "circle", "text", "title"]);

function make(tag, attributes, ...children) {
  const namespace = SVG_TAGS.has(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const colour = (index) => COLOURS[index % COLOURS.length];
const key = (index) => make("span", { class: "key", style: `background: ${colour(index)}` });
const short = (value) => String(Number(value.toPrecision(3)));
const duration = (seconds) =>
  seconds < 120 ? `${short(seconds)} s` : seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;

function finding(one) {
  const cause = (item) =>
    make("p", { class: item.likelihood === "unlikely" ? "quiet" : "" },
      make("b", {}, `${item.likelihood}: `), item.cause, item.observed && ` (${item.observed})`,
      item.likelihood !== "unlikely" && [` ${item.fix} `, item.overrides.map((text) => make("code", {}, text))]);
  const linked = one.source?.url.startsWith("https://");
  return make("div", { class: `card finding ${one.severity}` },
    make("h3", {}, `${one.id}: ${one.summary}`),
    make("p", {}, `Steps ${one.steps[0]} to ${one.steps[1]}. ${one.evidence}`),
    one.causes.map(cause),
    linked && make("p", {}, make("a", { href: one.source.url, rel: "noreferrer" }, one.source.title)));
}

function summary(run, index) {
  const verdict = run.tooShort ? "Too short to judge; nothing found so far." : "Nothing found.";
  return [
    make("h2", {}, key(index), run.label),
    make("p", { class: "quiet" }, [...run.about, `${run.steps} steps`].join(" · ")),
    run.findings.length ? run.findings.map(finding) : make("p", {}, verdict),
    run.actions.map((action) => make("p", {}, `At step ${action.step}, for ${action.rule}: ${action.said}`)),
  ];
}

function curve(name) {
  const [left, right, top, bottom] = [46, 292, 8, 132];
  const points = runs.flatMap((run) => run.curves[name] ?? []);
  const span = (values) => values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);
  const [[first, last], [low, high]] = [0, 1].map((axis) => span(points.map((point) => point[axis])));
  const x = (step) => left + ((right - left) * (Math.min(Math.max(step, first), last) - first)) / (last - first || 1);
  const y = (value) => (high > low ? bottom - ((bottom - top) * (value - low)) / (high - low) : (top + bottom) / 2);
  const label = (at, height, anchor, text, kind = "") =>
    make("text", { x: at, y: height, "text-anchor": anchor, class: kind }, text);
  // A finding that has no curve of its own is marked on the first.
  const marks = runs.flatMap((run) =>
    run.findings.filter((one) => name === (one.metric in run.curves ? one.metric : Object.keys(run.curves)[0])));
  return make("div", { class: "card curve" }, make("h3", {}, name),
    make("svg", { viewBox: "0 0 300 150", role: "img", "aria-label": name },
      marks.map(({ id, steps }, row) => [
        make("rect", { class: "mark", x: x(steps[0]), y: top, height: bottom - top, width: Math.max(3, x(steps[1]) - x(steps[0])) }),
        label(right - 3, top + 12 * (row + 1), "end", id, "mark-name"),
      ]),
      make("line", { class: "axis", x1: left, x2: right, y1: bottom, y2: bottom }),
      label(left - 5, y(high) + 4, "end", short(high)), high > low && label(left - 5, bottom + 3, "end", short(low)),
      label(left, 146, "start", String(first)), label(right, 146, "end", `step ${last}`),
      runs.map(({ curves }, index) => curves[name] && [
        make("polyline", {
          points: curves[name].map(([step, value]) => `${x(step)},${y(value)}`).join(" "),
          fill: "none", stroke: colour(index), "stroke-width": 1.6,
        }),
        curves[name].length < 50 && curves[name].map(([step, value]) =>
          make("circle", { cx: x(step), cy: y(value), r: 2, fill: colour(index) }, make("title", {}, `step ${step}: ${value}`))),
      ])),
    runs.map(({ notes }, index) => (notes[name] ?? []).map((note) => make("p", { class: "quiet" }, key(index), note))));
}

function time(run) {
  const phases = Object.entries(run.time).map(([name, seconds], index) => ({ name, seconds, index }));
  const total = phases.reduce((sum, phase) => sum + phase.seconds, 0);
  const shown = phases.filter((phase) => phase.seconds > total / 500);
  return total > 0 && make("div", { class: "time" },
    make("h3", {}, `${run.label}: ${duration(total)}`),
    make("div", { class: "bar" },
      shown.map(({ seconds, index }) => make("div", { style: `flex: ${seconds / total}; background: ${colour(index)}` }))),
    make("p", { class: "legend" },
      shown.map(({ name, seconds, index }) => [make("span", {}, key(index), `${name} ${Math.round((100 * seconds) / total)}%`), " "])));
}

// Green is what training makes likelier: an advantage above 0, or a KL below it.
function episode(one, rank, column, scale) {
  const piece = ([text, ...values]) => {
    const value = values[column];
    if (value == null) return make("span", { class: "quiet" }, text);
    const hue = (column ? -value : value) > 0 ? "26 152 112" : "208 52 44";
    const style = `background: rgb(${hue} / ${0.55 * Math.min(1, Math.abs(value) / scale)})`;
    return make("span", { class: "token", style, title: String(value) }, text);
  };
  const rewards = Object.entries(one.rewards).map(([name, score]) => `${name} ${short(score)}`);
  return make("div", { class: "card episode" },
    make("h3", {}, one.total === null ? "left out" : `${rank}${short(one.total)}${one.failure ? " (failed)" : ""}`),
    make("p", { class: "quiet" }, [...rewards, `ended by ${one.ended}`].join(" · ")),
    make("pre", {}, one.pieces.map(piece)), one.errors.map((error) => make("pre", {}, error)));
}

function browser(run, startAt) {
  const choices = (names) => names.map((name, index) => make("option", { value: index }, name));
  const step = make("select", { name: "step" }, choices(run.rollouts.map((one) => String(one.step))));
  const group = make("select", { name: "group" });
  const taught = run.rollouts[0].groups[0].episodes.some((one) => one.pieces.some((piece) => piece[2] != null));
  const shade = make("select", { name: "colour" }, choices(["advantage", ...(taught ? ["teacher KL"] : [])]));
  const view = make("div", {});

  function showGroup() {
    const { prompt, episodes } = run.rollouts[step.value].groups[group.value];
    const column = Number(shade.value);
    const sizes = episodes.flatMap((one) => one.pieces.map((piece) => Math.abs(piece[1 + column] ?? 0)));
    const scale = sizes.reduce((a, b) => Math.max(a, b), 1e-9);
    const totals = episodes.map((one) => one.total).filter((total) => total !== null);
    const rank = ({ total }) => (totals[0] === totals.at(-1) ? "" : total === totals[0] ? "best: " : total === totals.at(-1) ? "worst: " : "");
    view.replaceChildren(make("pre", {}, prompt),
      make("div", { class: "grid" }, episodes.map((one) => episode(one, rank(one), column, scale))));
  }
  function showStep() {
    group.replaceChildren(...choices(run.rollouts[step.value].groups.map((one) => `line ${one.line}`)));
    showGroup();
  }
  step.addEventListener("change", showStep);
  for (const select of [group, shade]) select.addEventListener("change", showGroup);
  step.value = startAt;
  showStep();
  return make("div", { class: "browser" }, make("p", {},
    make("label", {}, "Step", step), make("label", {}, "Group", group), make("label", {}, "Colour", shade)), view);
}

document.querySelector("main").append(make("div", {},
  make("h1", {}, "rnowflow report"),
  runs.map(summary),
  make("h2", {}, "Curves"),
  make("div", { class: "grid" }, [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].map(curve)),
  runs.some((run) => run.time.learning) && [make("h2", {}, "Where the time went"), runs.map(time)],
  runs.map((run, index) => run.rollouts.length && [
    make("h2", {}, key(index), `Early episodes of ${run.label}`), browser(run, 0),
    run.rollouts.length > 1 && [make("h2", {}, key(index), "Late episodes"), browser(run, run.rollouts.length - 1)],
  ])));
