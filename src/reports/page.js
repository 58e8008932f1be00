"use strict";
const byId = (id) => document.getElementById(id);
const { title, summary, split, nodes, kernels, findings } = JSON.parse(byId("data").textContent);
const canvas = byId("graph");
const [WIDTH, HEIGHT, COLUMN, ROW] = [150, 26, 170, 48];
const LINKS_SHOWN = 100;
const OUTSIDE = "#ffab91";
const segmentColour = (number) => `hsl(${100 + ((number * 67) % 190)} 55% 76%)`;
const colour = (node) => (node.reason ? OUTSIDE : node.segment === null ? "#e4e4e4" : segmentColour(node.segment));
const view = { x: 0, y: 0, scale: 1 };
let selected = null;

// Each node goes below what it reads, and one that nothing feeds just above its first reader.
function layOut() {
  for (const node of nodes) node.readers = [];
  for (const node of nodes) {
    node.reads = node.reads.map((index) => nodes[index]);
    node.row = node.reads.reduce((row, source) => Math.max(row, source.row + 1), 0);
    for (const source of node.reads) source.readers.push(node);
  }
  const shown = nodes.filter((node) => node.reason || node.segment !== null || node.readers.length);
  const rows = [];
  for (const node of shown) {
    if (!node.reads.length && node.readers.length) {
      node.row = node.readers.reduce((row, reader) => Math.min(row, reader.row - 1), Infinity);
    }
    (rows[node.row] ??= []).push(node);
  }
  const centre = (node) => node.reads.reduce((sum, source) => sum + (source.x ?? 0), 0) / (node.reads.length || 1);
  rows.forEach((row, number) => {
    row.sort((a, b) => centre(a) - centre(b));
    row.forEach((node, place) => Object.assign(node, { x: (place - (row.length - 1) / 2) * COLUMN, y: number * ROW }));
  });
  return shown;
}
const shown = layOut();

function draw() {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(width / 2, height / 2);
  pen.scale(view.scale, view.scale);
  pen.translate(-view.x, -view.y);
  const reach = height / 2 / view.scale + ROW;
  const [top, bottom] = [view.y - reach, view.y + reach];
  pen.strokeStyle = "#9aa";
  pen.beginPath();
  for (const node of shown) {
    for (const source of node.reads.filter((source) => node.y > top && source.y < bottom)) {
      // An edge that skips rows bends, so that it does not hide behind the nodes between.
      const bend = node.row - source.row > 1 ? COLUMN : 0;
      pen.moveTo(source.x, source.y + HEIGHT / 2);
      pen.quadraticCurveTo((source.x + node.x) / 2 + bend, (source.y + node.y) / 2, node.x, node.y - HEIGHT / 2);
    }
  }
  pen.stroke();
  Object.assign(pen, { font: "13px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  Object.assign(pen, { strokeStyle: "#000", lineWidth: 2 });
  for (const node of shown.filter((node) => node.y > top && node.y < bottom)) {
    const box = [node.x - WIDTH / 2, node.y - HEIGHT / 2, WIDTH, HEIGHT];
    pen.fillStyle = colour(node);
    pen.fillRect(...box);
    if (node === selected) pen.strokeRect(...box);
    pen.fillStyle = "#000";
    if (view.scale > 0.35) pen.fillText(node.op.split("::").pop(), node.x, node.y, WIDTH - 8);
  }
}

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function link(parent, targets) {
  for (const node of targets.slice(0, LINKS_SHOWN)) {
    add(parent, "button", `${node.op}: ${node.name}`).onclick = () => {
      if (node.x !== undefined) Object.assign(view, { x: node.x, y: node.y, scale: 1 });
      select(node);
    };
  }
  if (targets.length > LINKS_SHOWN) add(parent, "p", `and ${targets.length - LINKS_SHOWN} more`);
}

function select(node) {
  selected = node;
  const panel = byId("selected");
  panel.replaceChildren();
  if (node) {
    add(panel, "h2", `${node.op}: ${node.name}`);
    const inside = node.segment === null ? "Resolved while converting" : `In ${split.segments[node.segment].name}`;
    add(panel, "p", node.reason ? `On ONNX Runtime, since ${node.reason}.` : `${inside}.`);
    add(panel, "p", node.cost);
    for (const kernel of kernels.filter((kernel) => kernel.nodes.includes(node.name))) add(panel, "p", `Kernel ${kernel.heading}`);
    panel.scrollIntoView({ block: "nearest" });
  }
  draw();
}

const byName = new Map(nodes.map((node) => [node.name, node]));
function group(parent, heading, borderColor, names, lines) {
  const details = add(parent, "details");
  details.style.borderColor = borderColor;
  add(details, "summary", heading);
  for (const line of lines) add(details, "p", line);
  link(details, names.flatMap((name) => byName.get(name) ?? []));
  // The graph lacks the nodes inside loops and conditionals, and a saved engine has no graph.
  for (const name of names.filter((name) => !byName.has(name)).slice(0, LINKS_SHOWN)) add(details, "p", name);
}

document.title = byId("title").textContent = title;
byId("summary").textContent = summary;
split.segments.forEach((segment, number) => {
  const ports = (side) => segment[`${side}s`].map((port) => `${side} ${port.name}: ${port.type}[${port.shape.join(", ")}]`);
  group(byId("segments"), `${segment.name} (${segment.nodes.length})`, segmentColour(number), segment.nodes, [...ports("input"), ...ports("output")]);
});
for (const { reason, nodes } of split.outside) group(byId("outside"), `${reason} (${nodes.length})`, OUTSIDE, nodes, []);
for (const { heading, nodes } of findings) group(byId("findings"), heading, OUTSIDE, nodes, []);
for (const { heading, nodes, lines, findings } of kernels) {
  group(byId("kernels"), heading, findings.length ? OUTSIDE : "#ccc", nodes, [...findings, ...lines]);
}
for (const list of ["segments", "outside", "findings"].map(byId)) if (!list.firstChild) add(list, "p", "Nothing.");
byId("split").hidden = !nodes.length;
byId("inside").hidden = !kernels.length;

byId("search").oninput = ({ target }) => {
  const wanted = target.value.toLowerCase();
  byId("matches").replaceChildren();
  if (wanted) link(byId("matches"), nodes.filter((node) => `${node.op} ${node.name}`.toLowerCase().includes(wanted)));
};

function move(right, down) {
  view.x += right / view.scale;
  view.y += down / view.scale;
  draw();
}
canvas.onpointermove = (event) => event.buttons && move(-event.movementX, -event.movementY);
canvas.onwheel = (event) => {
  event.preventDefault();
  if (!event.ctrlKey) return move(event.deltaX, event.deltaY);
  view.scale = Math.min(2, Math.max(0.005, view.scale * 2 ** (-event.deltaY / 300)));
  draw();
};
canvas.onclick = (event) => {
  const x = view.x + (event.offsetX - canvas.clientWidth / 2) / view.scale;
  const y = view.y + (event.offsetY - canvas.clientHeight / 2) / view.scale;
  select(shown.find((node) => Math.abs(node.x - x) < WIDTH / 2 && Math.abs(node.y - y) < HEIGHT / 2) ?? selected);
};
onresize = draw;

const first = shown.find((node) => node.reason);
view.y = Math.max(first?.y ?? 0, canvas.clientHeight / 2 - ROW);
select(first ?? null);
