"use strict";
// Small parts of the page. Every string goes in as a text node, so no name can become markup.

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const share = (part, whole) => (whole ? part / whole : null);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const titled = (element, title) => Object.assign(element, { title });
const note = (...children) => make("p", "note", ...children);
const tag = (tone, text) => make("span", "tag", make("i", `key ${tone}`), text);

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const NOTHING = "–";
const count = (value) => (value == null ? NOTHING : COMPACT.format(value));
const percent = (value) => (value == null ? NOTHING : `${(100 * value).toFixed(0)}%`);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

function time(seconds) {
  if (seconds == null) return NOTHING;
  const units = [[5400, 3600, "h"], [90, 60, "min"], [0.9995, 1, "s"], [-Infinity, 0.001, "ms"]];
  const [, size, unit] = units.find(([least]) => seconds >= least);
  const value = seconds / size;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${unit}`;
}

// Each piece is a tone and its share of the width.
function bar(...pieces) {
  return make("div", "bar", ...pieces.map(([tone, part]) => {
    const piece = make("i", tone);
    piece.style.width = `${100 * Math.min(Math.max(part || 0, 0), 1)}%`;
    return piece;
  }));
}

// Each column is a heading, a class, and a function from a row to its cell.
function table(columns, rows, empty, rowClass = () => "") {
  if (!rows.length) return note(empty);
  const head = make("tr", "", ...columns.map(([name, kind]) => make("th", kind, name)));
  const body = rows.map((row) => make("tr", rowClass(row), ...columns.map(([, kind, show]) => {
    const content = show(row);
    const cell = make("td", kind, content);
    return typeof content === "string" ? titled(cell, content) : cell;
  })));
  return make("table", "", make("thead", "", head), make("tbody", "", ...body));
}
