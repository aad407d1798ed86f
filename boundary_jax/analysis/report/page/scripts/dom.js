// These helpers build elements and format numbers. A run's text only ever enters the page as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** This function scrolls `box`, and not the page, just enough to show `child`. */
function reveal(box, child) {
  const [outer, inner] = [box, child].map((element) => element.getBoundingClientRect());
  const header = box.querySelector("thead")?.offsetHeight ?? 0;
  box.scrollTop += Math.min(inner.top - outer.top - header, Math.max(0, inner.bottom - outer.bottom + 1));
  box.scrollLeft += Math.max(0, inner.right - outer.right);
}

const signed = (number) => `${number < 0 ? "−" : "+"}${Math.abs(number).toFixed(2)}`;
const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const exact = (number) => (number === null ? "n/a" : String(Number(number.toFixed(4))));
