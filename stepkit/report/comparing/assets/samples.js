// Each run's samples, along one slider over time.

const FRAME_MILLISECONDS = 350;
const MOST_TILES = 24; // With more, one name of samples is shown at first.

const player = { tiles: [], moments: [], timer: null };

function tile(run, reel, colour) {
  const load = () => image.classList.toggle("enlarged", image.clientWidth > 1.5 * image.naturalWidth);
  const image = element("img", { alt: `${reel.name} of ${data.names[run]}`, load });
  const when = element("div", { class: "quiet" });
  const name = element("b", { class: "name", title: data.names[run] }, data.names[run]);
  const caption = element("figcaption", {}, element("div", { class: "controls" }, swatch(colour), name), when);
  const node = element("figure", { class: "card", ...standingFor(run) }, caption, image);
  return { node, image, when, frames: reel.frames[run], label: data.reels.length > 1 ? `${reel.name}, ` : "" };
}

/** Each tile gets its run's latest picture at that moment. */
function showMoment() {
  const moment = player.moments[byId("time").value];
  byId("moment").textContent = moment === undefined ? "" : `${state.axis} ${grouped(moment)}`;
  for (const { image, when, frames, label } of player.tiles) {
    const frame = frames.findLast((each) => each[state.axis] <= moment);
    const { epoch, step, picture } = frame ?? frames[0];
    if (image.src !== data.pictures[picture]) image.src = data.pictures[picture];
    image.classList.toggle("early", !frame);
    when.textContent = `${label}${frame ? "" : "none before "}epoch ${grouped(epoch)}, step ${grouped(step)}`;
  }
}

/** The slider stays as far along as it was. */
function drawGallery() {
  const [slider, colourOf, chosen] = [byId("time"), colouring(), byId("reel").value];
  const reels = chosen === "all" ? data.reels : [data.reels[chosen]];
  const reelsOf = (run) => reels.filter((reel) => reel.frames[run].length);
  const moments = reels.flatMap((reel) => reel.frames.flat().map((frame) => frame[state.axis]));
  const share = player.moments.length > 1 ? slider.value / slider.max : 1;
  player.tiles = shownRuns().flatMap((run) => reelsOf(run).map((reel) => tile(run, reel, colourOf(run))));
  player.moments = [...new Set(moments)].sort((a, b) => a - b);
  slider.max = player.moments.length - 1;
  slider.value = Math.round(share * slider.max);
  byId("gallery").style.setProperty("--size", `${byId("size").value}px`);
  byId("gallery").replaceChildren(...player.tiles.map((each) => each.node));
  showMoment();
}

function pause() {
  clearInterval(player.timer);
  player.timer = null;
  byId("play").textContent = "Play";
}

function play() {
  const slider = byId("time");
  const moveTo = (index) => {
    slider.value = index;
    showMoment();
    if (slider.value === slider.max) pause();
  };
  byId("play").textContent = "Pause";
  player.timer = setInterval(() => moveTo(Number(slider.value) + 1), FRAME_MILLISECONDS);
  if (slider.value === slider.max) moveTo(0);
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
  byId("time").addEventListener("input", () => {
    pause();
    showMoment();
  });
  listeners.change.push(drawGallery);
}
