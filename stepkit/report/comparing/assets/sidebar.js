// The list of runs, which is the legend of every chart, and the ways to narrow it.

const TOP_RUNS = 5;

const showOnly = (runs) => update({ unticked: new Set(RUNS.filter((run) => !runs.includes(run))) });

function legendEntry(run, colour, figure) {
  const change = (event) => {
    state.unticked[event.target.checked ? "delete" : "add"](run);
    update();
    byId("legend").querySelector(`[data-run="${run}"] input`).focus();
  };
  const tick = element("input", { type: "checkbox", change, focus: () => light(run), blur: () => light(null) });
  tick.checked = !state.unticked.has(run);
  return element(
    "li",
    { ...standingFor(run), colour },
    element("label", {}, tick, element("span", { class: `name ${statusClass(run)}` }, ...breakable(data.names[run]))),
    element("button", { title: "Show only this run", click: () => showOnly([run]) }, "only"),
    ...(figure ? [element("span", { class: "quiet" }, figure.cells[run])] : []),
  );
}

function drawSidebar() {
  const colourOf = colouring();
  const hasKey = state.colouredBy !== NAME && new Set(state.colouredBy.cells).size <= PALETTE.length;
  const figure = state.sortedBy?.isNumeric ? state.sortedBy : null;
  byId("figure").textContent = figure?.title ?? "";
  byId("count").textContent = `${grouped(shownRuns().length)} of ${grouped(RUNS.length)} shown`;
  byId("colours").replaceChildren(...(hasKey ? chips(state.colouredBy, colourOf) : []));
  byId("legend").replaceChildren(...listedRuns().map((run) => legendEntry(run, colourOf(run), figure)));
}

function setUpSidebar() {
  const colourings = [NAME, STATUS, ...SETTINGS];
  byId("colour").append(...colourings.map((column, index) => option(index, column.title)));
  byId("colour").value = colourings.indexOf(state.colouredBy);
  byId("colour").addEventListener("change", (event) => update({ colouredBy: colourings[event.target.value] }));
  byId("filter").addEventListener("input", (event) => {
    update({ terms: event.target.value.toLowerCase().split(/\s+/).filter(Boolean) });
  });
  byId("all").addEventListener("click", () => {
    byId("filter").value = "";
    update({ terms: [], chosen: new Map(), unticked: new Set() });
  });
  byId("none").addEventListener("click", () => showOnly([]));
  byId("top").addEventListener("click", () => showOnly(listedRuns().slice(0, TOP_RUNS)));
  listeners.change.push(drawSidebar);
}
