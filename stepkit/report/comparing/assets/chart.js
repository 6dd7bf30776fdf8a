// One metric, with a line for each run.

const MARGIN = { top: 10, right: 16, bottom: 24 };
const MOST_DOTS = 12; // A line with more points is drawn without them.
const MOST_SETTINGS = 6; // In a tooltip.
const REACH = 40; // Pixels from the pointer to the point that it means.

class Chart {
  constructor({ name, lines }) {
    Object.assign(this, { name, lines, isLog: null, showsOutliers: false, drawn: new Map() });
    const button = (label, title, click) => element("button", { title, click }, label);
    this.outliers = button("outliers", "Fit the axis to the values that lie far from the rest", () => {
      this.showsOutliers = !this.showsOutliers;
      this.draw();
    });
    this.log = button("log", "Logarithmic axis", () => {
      this.isLog = this.log.ariaPressed !== "true";
      this.draw();
    });
    const wide = button("wide", "Enlarge the chart", () => (wide.ariaPressed = this.node.classList.toggle("wide")));
    this.svg = shape("svg", {
      role: "img",
      "aria-label": name,
      pointermove: (event) => this.point(event),
      pointerleave: () => this.release(),
    });
    const caption = element("figcaption", {}, element("h3", {}, name), this.outliers, this.log, wide);
    this.node = element("figure", { class: "card chart" }, caption, this.svg);
    new ResizeObserver(() => this.draw()).observe(this.svg);
    listeners.change.push(() => this.draw());
    listeners.light.push(() => this.highlight());
  }

  draw() {
    const runs = shownRuns().filter((run) => this.lines[run]);
    const { width, height } = this.svg.getBoundingClientRect();
    const [range, isLog] = this.valueRange(runs);
    const bottom = height - MARGIN.bottom;
    const levels = range ? (isLog ? logTicks : linearTicks)(range, Math.max(2, Math.round(height / 31))) : [];
    const left = 14 + 6.5 * Math.max(4, ...levels.map((level) => formatted(level, 6).length));
    const times = runs.flatMap((run) => [this.timesOf(run)[0], this.timesOf(run).at(-1)]);
    const span = [Math.min(...times), Math.max(...times)];
    const box = { left, right: width - MARGIN.right, bottom };
    const x = scale(span, [left + 4, box.right]);
    const y = scale(range ?? [0, 1], [bottom - 8, MARGIN.top], isLog);

    const colourOf = colouring();
    this.drawn = new Map(runs.map((run) => [run, this.trace(run, x, y, bottom, colourOf(run))]));
    this.all = shape("g", { class: "lines" }, ...[...this.drawn.values()].reverse().map((each) => each.node));
    this.spotlight = shape("g", { class: "spotlight" });
    this.marker = shape("circle", { r: 3.5, visibility: "hidden" });
    const moments = runs.length ? linearTicks(span, Math.max(2, Math.round(width / 80)), 1) : [];
    const plot = shape("svg", { width, height: Math.max(0, bottom) }, this.all, this.spotlight); // It clips the lines.
    this.svg.replaceChildren(...axes(box, moments, x, levels, y), plot, this.marker);
  }

  timesOf(run) {
    return data.axes[this.lines[run].axis][state.axis];
  }

  /** The ends of the vertical axis, or null with no value to show, and whether it is logarithmic. */
  valueRange(runs) {
    const all = Float64Array.from(runs.flatMap((run) => this.lines[run].values.filter((each) => each !== null))).sort();
    const canBeLog = all[0] > 0;
    const ends = [all[0], all.at(-1)];
    const usual = all.length ? usualRange(all) : ends;
    const range = this.showsOutliers ? ends : usual;
    const isLog = canBeLog && (this.isLog ?? suitsLog(this.showsOutliers ? ends : all));
    this.outliers.hidden = usual.every((end, index) => end === ends[index]);
    this.outliers.ariaPressed = this.showsOutliers;
    this.log.hidden = !canBeLog;
    this.log.ariaPressed = isLog;
    return [all.length ? range : null, isLog];
  }

  /** A value that is not finite breaks the line, and leaves a cross on the axis. */
  trace(run, x, y, bottom, colour) {
    const { values } = this.lines[run];
    const points = this.timesOf(run).map((time, at) => [x(time), values[at] === null ? bottom - 4 : y(values[at])]);
    const paths = { line: "", dots: "", gaps: "" };
    points.forEach((point, at) => {
      const place = point.map((each) => each.toFixed(1)).join(" ");
      const [follows, leads] = [values[at - 1], values[at + 1]].map((each) => typeof each === "number");
      if (values[at] === null) {
        if (follows || at === 0) paths.gaps += `M${place}m-3 -3l6 6m0 -6l-6 6`;
        return;
      }
      paths.line += `${follows ? "L" : "M"}${place}`;
      if (values.length <= MOST_DOTS || !(follows || leads)) paths.dots += `M${place}h0`;
    });
    const strokes = Object.entries(paths).filter(([, d]) => d);
    const node = shape("g", { colour }, ...strokes.map(([kind, d]) => shape("path", { class: kind, d })));
    return { points, values, node };
  }

  highlight() {
    const lit = this.drawn.get(state.lit);
    this.all?.classList.toggle("faded", Boolean(lit));
    this.spotlight?.replaceChildren(...(lit ? [lit.node.cloneNode(true)] : []));
  }

  point(event) {
    const { left, top } = this.svg.getBoundingClientRect();
    const nearest = nearestPoint(this.drawn, [event.clientX - left, event.clientY - top]);
    if (!nearest) return this.release();
    const { run, at } = nearest;
    const [cx, cy] = this.drawn.get(run).points[at];
    const [value, { epoch, step }] = [this.lines[run].values[at], data.axes[this.lines[run].axis]];
    const settings = SETTINGS.slice(0, MOST_SETTINGS).map((each) => `${each.title}=${each.cells[run]}`);
    light(run);
    filled(this.marker, { cx, cy, visibility: "visible" }, []);
    showTooltip(
      event,
      element("div", {}, swatch(colouring()(run)), " ", element("b", {}, data.names[run])),
      element("div", {}, `${this.name} `, element("b", {}, value === null ? "nan" : formatted(value, 6))),
      element("div", { class: "quiet" }, `epoch ${grouped(epoch[at])}, step ${grouped(step[at])}`),
      element("div", { class: "quiet" }, settings.join(", ")),
    );
  }

  release() {
    light(null);
    hideTooltip();
    this.marker?.setAttribute("visibility", "hidden");
  }
}

function axes({ left, right, bottom }, moments, x, levels, y) {
  const label = (words, attributes) => shape("text", attributes, words);
  const anchor = (at) => (at > right - 14 ? "end" : "middle");
  return [
    shape("path", { class: "grid", d: levels.map((level) => `M${left} ${y(level)}H${right}`).join("") }),
    shape("path", { class: "frame", d: `M${left} ${MARGIN.top}V${bottom}H${right}` }),
    ...levels.map((level) => label(formatted(level, 6), { x: left - 6, y: y(level) + 4, "text-anchor": "end" })),
    ...moments.map((time) => label(grouped(time), { x: x(time), y: bottom + 16, "text-anchor": anchor(x(time)) })),
    label(state.axis, { x: 0, y: bottom + 16 }),
  ];
}

/** The nearer end of the stretch of line that is closest to the pointer. */
function nearestPoint(drawn, [x, y]) {
  let [nearest, least] = [null, REACH];
  for (const [run, { points, values }] of drawn) {
    points.forEach(([fromX, fromY], at) => {
      const isJoined = values[at] !== null && typeof values[at + 1] === "number";
      const [toX, toY] = points[isJoined ? at + 1 : at];
      const [across, up] = [toX - fromX, toY - fromY];
      const along = ((x - fromX) * across + (y - fromY) * up) / (across ** 2 + up ** 2 || 1);
      const share = Math.max(0, Math.min(1, along));
      const distance = Math.hypot(fromX + share * across - x, fromY + share * up - y);
      if (distance < least) [nearest, least] = [{ run, at: at + Math.round(share) }, distance];
    });
  }
  return nearest;
}

function setUpCharts() {
  const charts = data.charts.map((each) => new Chart(each).node);
  const instead = element("p", { class: "quiet" }, "No run has finished an epoch.");
  byId("charts").append(...(charts.length ? charts : [instead]));
  byId("axis").addEventListener("change", (event) => update({ axis: event.target.value }));
}
