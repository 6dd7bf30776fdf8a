// What the reader has chosen, and which runs that leaves. A run is its index in `data.names`.

const data = JSON.parse(byId("data").textContent);
const RUNS = [...data.names.keys()];
const [NAME, STATUS] = data.columns;
const SETTINGS = data.columns.filter((column) => column.kind === "setting");
const PALETTE = [
  "#3584e4", "#e8801a", "#2a9d55", "#d6459b", "#8b5cd6", "#17a2b0", "#b59a12", "#e5484d", "#96664a", "#7a8699",
];

const BEST = data.columns.find((column) => column.kind === "best");
const state = {
  sortedBy: data.columns[data.sortedBy] ?? BEST ?? null,
  highestFirst: data.sortedBy === null ? Boolean(BEST?.highestFirst) : data.highestFirst,
  colouredBy: firstColouring(),
  axis: "step",
  terms: [],
  chosen: new Map(), // For a column, the cells that a run must have one of.
  unticked: new Set(),
  lit: null,
};

const listeners = { change: [], light: [] };

function update(changes = {}) {
  Object.assign(state, changes, { lit: null });
  for (const listener of listeners.change) listener();
}

/** Picks out one run all over the page, or none. */
function light(run) {
  if (run === state.lit) return;
  state.lit = run;
  for (const each of document.querySelectorAll("[data-run]")) {
    each.classList.toggle("lit", Number(each.dataset.run) === run);
  }
  for (const listener of listeners.light) listener();
}

/** The attributes of an element that stands for a run. */
function standingFor(run) {
  return { "data-run": run, pointerenter: () => light(run), pointerleave: () => light(null) };
}

/** Runs with no value come last in either direction. */
function byRank(column, sign = 1) {
  return (a, b) => {
    const [first, second] = [column.ranks[a], column.ranks[b]];
    return (first === null) - (second === null) || sign * (first - second);
  };
}

/** Those that pass the filter, in the table's order. */
function listedRuns() {
  const isChosen = (run) => [...state.chosen].every(([column, cells]) => !cells.size || cells.has(column.cells[run]));
  const runs = RUNS.filter((run) => isChosen(run) && state.terms.every((term) => matches(run, term)));
  return state.sortedBy ? runs.sort(byRank(state.sortedBy, state.highestFirst ? -1 : 1)) : runs;
}

const shownRuns = () => listedRuns().filter((run) => !state.unticked.has(run));

/** `name=value` must be a setting's whole value. Any other word may be a part of the name, the status or a value. */
function matches(run, term) {
  if (term.startsWith("-")) return term === "-" || !matches(run, term.slice(1));
  const columns = [NAME, STATUS, ...SETTINGS];
  const named = columns.find((column) => term.startsWith(`${column.title.toLowerCase()}=`));
  if (!named) return columns.some((column) => column.cells[run].toLowerCase().includes(term));
  const [wanted, cell] = [term.slice(term.indexOf("=") + 1), named.cells[run].toLowerCase()];
  return wanted === "" || wanted === cell || Number(wanted) === Number(cell);
}

/** The different cells of a column, in order. */
function cellsOf(column) {
  return [...new Set([...RUNS].sort(byRank(column)).map((run) => column.cells[run]))];
}

/** More runs than colours are easier to read by the values of a setting. */
function firstColouring() {
  const variety = (column) => new Set(column.cells).size;
  const telling = SETTINGS.filter((column) => column.title !== "seed" && variety(column) <= PALETTE.length);
  return (RUNS.length > PALETTE.length && telling.sort((a, b) => variety(b) - variety(a))[0]) || NAME;
}

/** A function from a run to its colour. */
function colouring() {
  const cells = state.colouredBy === NAME ? data.names : cellsOf(state.colouredBy);
  const colourAt = (index) => {
    if (cells.length <= PALETTE.length) return PALETTE[index];
    if (state.colouredBy.isNumeric) return `hsl(${265 - (250 * index) / (cells.length - 1)} 68% 48%)`;
    return `hsl(${(212 + index * 137.5) % 360} 66% ${[50, 38, 60][index % 3]}%)`; // Neighbours lie far apart.
  };
  const colours = new Map(cells.map((cell, index) => [cell, colourAt(index)]));
  return (run) => colours.get(state.colouredBy.cells[run]);
}

/** A button for each value of a column, which narrows the runs to those that have it. */
function chips(column, colourOf) {
  if (!state.chosen.has(column)) state.chosen.set(column, new Set());
  const chosen = state.chosen.get(column);
  return cellsOf(column).map((cell) => {
    const runs = RUNS.filter((run) => column.cells[run] === cell);
    const click = () => {
      if (!chosen.delete(cell)) chosen.add(cell);
      update();
    };
    const mark = column === state.colouredBy ? [swatch(colourOf(runs[0]))] : [];
    const attributes = { "aria-pressed": chosen.has(cell), click };
    return element("button", attributes, ...mark, cell, element("small", {}, `×${runs.length}`));
  });
}

function statusClass(run) {
  const status = STATUS.cells[run];
  return ["diverged", "failed", "killed"].includes(status) ? "bad" : status === "running" ? "live" : "";
}
