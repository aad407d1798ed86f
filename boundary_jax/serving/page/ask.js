// Everything from the server enters the page as a text node, so a passage's markup stays text.

const form = document.querySelector("form");
const [error, result] = ["error", "result"].map((id) => document.getElementById(id));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

async function call(route, body) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${form.elements.key.value}` };
  const reply = await fetch(`v1/${route}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
  if (reply.status === 401) document.getElementById("key").hidden = false;
  const content = await reply.json();
  if (!reply.ok) throw new Error(content.error.message);
  return content;
}

function origin({ title, source, page }) {
  const isLink = /^https?:\/\//i.test(source ?? "");
  const where = isLink ? Object.assign(element("a", "", source), { href: source, rel: "noreferrer" }) : source;
  const parts = [title, where, page && `page ${page}`].filter(Boolean);
  return element("cite", "", ...parts.flatMap((part, index) => (index ? [" · ", part] : [part])));
}

function quoted(text, passage) {
  return element("blockquote", "", element("p", "", text), origin(passage));
}

function show({ choices, boundary }) {
  const shown = [element("p", `answer ${boundary.status}`, choices[0].message.content)];
  if (boundary.confidence !== null) {
    const subject = boundary.status === "answered" ? "Confidence" : "Confidence in its last draft";
    const text = `${subject}: ${(100 * boundary.confidence).toFixed(1)}%${boundary.calibrated ? "" : ", not calibrated"}`;
    shown.push(element("p", "confidence", Object.assign(element("meter", ""), { value: boundary.confidence }), text));
  }
  if (boundary.from_memory) shown.push(element("p", "memory", "From memory: no passage that it read supports this."));
  if (boundary.citations.length) {
    const quotes = boundary.citations.map((citation) => quoted(citation.quote, citation));
    shown.push(element("div", "citations", element("h2", "", "Sources"), ...quotes));
  }
  const searches = boundary.searches.map(({ query, passages }) => {
    const found = passages.map((passage) => quoted(passage.text, passage));
    return element("details", "", element("summary", "", query), ...(found.length ? found : ["Nothing was found."]));
  });
  shown.push(element("div", "searches", element("h2", "", searches.length ? "Searches" : "No searches"), ...searches));
  result.replaceChildren(...shown);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { question, max_error, search_cost } = form.elements;
  const button = form.querySelector("button");
  button.disabled = true;
  error.textContent = "";
  result.replaceChildren("Asking…");
  try {
    const { data } = await call("models");
    show(await call("chat/completions", {
      model: data[0].id,
      messages: [{ role: "user", content: question.value }],
      max_error: max_error.value ? max_error.valueAsNumber / 100 : null,
      search_cost: search_cost.value ? search_cost.valueAsNumber : null,
    }));
  } catch (failure) {
    result.replaceChildren();
    error.textContent = failure.message;
  } finally {
    button.disabled = false;
  }
});
