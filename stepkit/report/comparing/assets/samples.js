// Each run's samples, along one slider over time.

const [LONGEST_FRAME, WHOLE_PLAY] = [400, 10_000]; // Milliseconds.
const MOST_TILES = 24; // With more, one name of samples is shown at first.

const player = { tiles: [], moments: [], chosen: null, timer: null };

function tile(run, reel, colour) {
  const load = () => image.classList.toggle("enlarged", image.clientWidth > 1.5 * image.naturalWidth);
  const image = element("img", { alt: `${reel.name} of ${data.names[run]}`, load });
  const when = element("div", { class: "quiet" });
  const name = element("b", { class: "name" }, ...breakable(data.names[run]));
  const caption = element("figcaption", {}, element("div", { class: "controls" }, swatch(colour), name), when);
  const node = element("figure", { class: "card", ...standingFor(run) }, caption, image);
  return { node, image, when, frames: reel.frames[run], label: data.reels.length > 1 ? `${reel.name}, ` : "" };
}

/** Each tile gets its run's latest picture at that moment. */
function showMoment() {
  const moment = player.moments[byId("time").value]?.[state.axis];
  byId("moment").textContent = moment === undefined ? "" : `${state.axis} ${grouped(moment)}`;
  for (const { image, when, frames, label } of player.tiles) {
    const frame = frames.findLast((each) => each[state.axis] <= moment);
    const { epoch, step, picture } = frame ?? frames[0];
    if (image.src !== data.pictures[picture]) image.src = data.pictures[picture];
    image.classList.toggle("early", !frame);
    when.textContent = `${label}${frame ? "" : "none before "}epoch ${grouped(epoch)}, step ${grouped(step)}`;
  }
}

function drawGallery() {
  const [slider, colourOf, chosen] = [byId("time"), colouring(), byId("reel").value];
  const reels = chosen === "all" ? data.reels : [data.reels[chosen]];
  const reelsOf = (run) => reels.filter((reel) => reel.frames[run].length);
  player.tiles = shownRuns().flatMap((run) => reelsOf(run).map((reel) => tile(run, reel, colourOf(run))));
  const frames = player.tiles.flatMap((each) => each.frames).reverse(); // So the first run ties steps to epochs.
  const byTime = new Map(frames.map((frame) => [frame[state.axis], frame]));
  player.moments = [...byTime.values()].sort((a, b) => a[state.axis] - b[state.axis]);
  slider.max = Math.max(0, player.moments.length - 1);
  slider.value = player.moments.findLastIndex((each) => each[state.axis] <= (player.chosen?.[state.axis] ?? Infinity));
  byId("gallery").style.setProperty("--size", `${byId("size").value}px`);
  byId("gallery").replaceChildren(...player.tiles.map((each) => each.node));
  showMoment();
}

const isAtEnd = () => byId("time").value === byId("time").max;

/** The moment is remembered, so that the slider stays there when the runs or the axis change. */
function moveTo(index) {
  byId("time").value = index;
  player.chosen = isAtEnd() ? null : player.moments[index];
  showMoment();
}

function pause() {
  clearInterval(player.timer);
  player.timer = null;
  byId("play").textContent = "Play";
}

function play() {
  if (isAtEnd()) moveTo(0);
  byId("play").textContent = "Pause";
  player.timer = setInterval(() => {
    moveTo(byId("time").valueAsNumber + 1);
    if (isAtEnd()) pause();
  }, Math.min(LONGEST_FRAME, WHOLE_PLAY / player.moments.length));
}

function setUpSamples() {
  byId("samples").hidden = byId("to-samples").hidden = !data.reels.length;
  if (!data.reels.length) return;
  byId("reel").append(option("all", "All samples"), ...data.reels.map((reel, index) => option(index, reel.name)));
  byId("reel").value = data.reels.length * RUNS.length > MOST_TILES ? 0 : "all";
  byId("reel").hidden = data.reels.length === 1;
  byId("thinned").hidden = !data.reels.some((reel) => reel.isThinned);
  for (const id of ["reel", "size"]) byId(id).addEventListener("change", drawGallery);
  byId("play").addEventListener("click", () => (player.timer === null ? play() : pause()));
  byId("time").addEventListener("input", (event) => {
    pause();
    moveTo(event.target.valueAsNumber);
  });
  listeners.change.push(drawGallery);
}
