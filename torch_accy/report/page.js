// Shows the chosen launch in the side panel, and marks its row wherever that appears.
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];
const copy = (id) => document.getElementById(id)?.content.cloneNode(true) ?? "";
const launches = all("nav a");
let current = 0;

function chip(launch) {
  const button = one(`#steps .chip[data-row="${launches[launch].dataset.row}"]`).cloneNode(true);
  button.dataset.launch = launch;
  return button;
}

function show(launch) {
  const { row, step, held } = launches[(current = launch)].dataset;
  const [into, from] = [all(`path[data-to="${launch}"]`), all(`path[data-from="${launch}"]`)];
  const flow = [into.map((x) => x.dataset.from), [launch], from.map((x) => x.dataset.to)];
  all("#flow div").forEach((level, n) => level.replaceChildren(...flow[n].map(chip)));
  one("#position").textContent = `launch ${launch + 1} of ${launches.length}, with ${held} held`;
  one("#details").replaceChildren(copy(`step-${step}`));
  one("#code").replaceChildren(copy(`kernel-${one(`#step-${step}`).dataset.kernel}`));
  for (const x of all(".on, .here")) x.classList.remove("on", "here");
  for (const x of [...all(`[data-row="${row}"]`), ...into, ...from]) x.classList.add("on");
  launches[launch].classList.add("here");
  const view = one(".scroll"), { left } = launches[launch].getBoundingClientRect();
  const offset = left - view.getBoundingClientRect().left;
  if (offset < 0 || offset > view.clientWidth) view.scrollLeft += offset - view.clientWidth / 2;
}

function choose({ launch, row, move }) {
  const next = move ? current + Number(move) : launch ?? one(`nav [data-row="${row}"]`).dataset.launch;
  if (launches[next]) show(Number(next));
}

function fit() {
  const whole = one(".scroll").clientWidth, closest = Math.max(1, (20 * launches.length) / whole);
  one("#plan").style.width = `${100 * closest ** one("#zoom").value}%`;
  one("nav").classList.toggle("named", one("#plan").clientWidth >= 12 * launches.length);
}

if (launches.length) {
  const moves = { ArrowLeft: -1, ArrowRight: 1 }, targets = "[data-row], [data-move]";
  onclick = ({ target }) => target.closest(targets) && choose(target.closest(targets).dataset);
  onkeydown = ({ key, target }) => moves[key] && target.id != "zoom" && choose({ move: moves[key] });
  onresize = one("#zoom").oninput = () => (fit(), show(current));
  one("aside").hidden = false;
  fit();
  choose((one('#steps [data-row]:not([data-kind="library"])') ?? launches[0]).dataset);
}
