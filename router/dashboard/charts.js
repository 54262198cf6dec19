// Lines over time.

function shape(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

// Each line is a tone and a function from a moment to its value, which may be null.
function drawChart(box, fleet, lines, label, fixedTop) {
  const { timeline, now_s, moment_s } = fleet;
  const values = lines.flatMap(([, read]) => timeline.map(read));
  const top = fixedTop ?? roundUp(Math.max(0.001, ...values));
  const minutes = Math.min(Math.ceil((now_s - (timeline[0]?.start_s ?? now_s - 1)) / 60), 10);
  const [width, height, left] = [box.clientWidth, box.clientHeight, 48];
  const x = (at_s) => left + (width - left - 4) * Math.max(1 - (now_s - at_s) / (60 * minutes), 0);
  const y = (value) => 6 + (height - 26) * (1 - value / top);

  const parts = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
  ]);
  parts.push(
    shape("text", { x: left, y: height - 2 }, `${minutes} min ago`),
    shape("text", { x: width, y: height - 2, "text-anchor": "end" }, "now"),
  );
  for (const [tone, read] of lines) {
    let path = "";
    let last_s = -Infinity;
    for (const moment of timeline.filter((each) => read(each) != null)) {
      const point = `${x(Math.min(moment.start_s + moment_s, now_s))} ${y(read(moment))}`;
      // A quiet spell is a gap in the line, and a lone moment a dot.
      path += moment.start_s - last_s > 3 * moment_s ? `M${point}h0` : `L${point}`;
      last_s = moment.start_s;
    }
    parts.push(shape("path", { d: path, class: tone }));
  }
  box.replaceChildren(shape("svg", { width, height, role: "img" }, ...parts));
}
