// The table with a row for each run, and the lists of settings.

const GROUPS = { state: "", best: "best epoch", setting: "settings that differ", last: "last value" };
const COLUMNS = Object.keys(GROUPS).flatMap((kind) => data.columns.filter((column) => column.kind === kind));

function classOf(column) {
  const startsGroup = column !== NAME && COLUMNS[COLUMNS.indexOf(column) - 1].kind !== column.kind;
  return `${column.isNumeric ? "numeric" : ""} ${startsGroup ? "divided" : ""}`;
}

function groupHeadings() {
  return Object.entries(GROUPS).flatMap(([kind, title]) => {
    const colspan = COLUMNS.filter((column) => column.kind === kind).length;
    return colspan ? [element("th", { colspan, class: title && "divided" }, title)] : [];
  });
}

/** The first click puts the best first, and the next turns the order around. */
function heading(column) {
  const click = () => {
    update({ sortedBy: column, highestFirst: column === state.sortedBy ? !state.highestFirst : column.highestFirst });
  };
  return element("th", { class: classOf(column), scope: "col" }, element("button", { click }, column.title));
}

function tableRow(run, colour) {
  const cells = COLUMNS.map((column) => {
    const tone = column === STATUS ? statusClass(run) : column.cells[run] === "nan" ? "bad" : "";
    const words = column.isNumeric ? [column.cells[run]] : breakable(column.cells[run]);
    const content = element("div", { class: tone }, ...(column === NAME ? [swatch(colour)] : []), ...words);
    return element("td", { class: classOf(column) }, content);
  });
  return element("tr", standingFor(run), ...cells);
}

function drawTables(headings) {
  const colourOf = colouring();
  const direction = state.highestFirst ? "descending" : "ascending";
  headings.forEach((each, index) => (each.ariaSort = COLUMNS[index] === state.sortedBy ? direction : null));
  byId("table").tBodies[0].replaceChildren(...shownRuns().map((run) => tableRow(run, colourOf(run))));
  const differing = SETTINGS.flatMap((column) => [
    element("dt", {}, column.title),
    element("dd", { class: "chips" }, ...chips(column, colourOf)),
  ]);
  byId("differing").replaceChildren(...(differing.length ? differing : [element("dt", {}, "No setting differs.")]));
}

function setUpTables() {
  const headings = COLUMNS.map(heading);
  byId("table").tHead.append(element("tr", { class: "groups" }, ...groupHeadings()), element("tr", {}, ...headings));
  byId("shared").append(...data.shared.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  listeners.change.push(() => drawTables(headings));
}
