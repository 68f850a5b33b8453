// Runs in every page before its own scripts, and finds what a person could click or read on it.
(() => {
  const NATIVE = "a[href], button, input:not([type=hidden]), select, textarea, summary";
  const ROLES = ["button", "link", "tab", "menuitem", "option", "checkbox", "radio", "switch", "treeitem"];
  const DECLARED = ROLES.map(role => `[role=${role}]`).join();
  const TICKED = "input[type=checkbox], input[type=radio]";
  const TYPED = ["text", "password", "search", "email", "url", "tel", "number", "textarea"];
  const SMALLEST = 4;

  // A listener cannot be read back from the DOM, so each is noted as it is added.
  const listening = new WeakSet(), listen = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (kind, ...rest) {
    if (this instanceof Element && ["click", "mousedown", "mouseup"].includes(kind)) listening.add(this);
    return listen.call(this, kind, ...rest);
  };
  window.alert = window.confirm = window.prompt = window.print = () => null;

  // A tick box inside its label is clicked anywhere on that label.
  const isWhole = one => one.matches(NATIVE) || (one.matches("label") && one.querySelector(TICKED));
  const points = one => getComputedStyle(one).cursor === "pointer";
  const reacts = one =>
    isWhole(one) || one.matches(DECLARED) || listening.has(one) || one.onclick ||
    (points(one) && !points(one.parentElement));

  function nameOf(one) {
    const texts = elements => [...elements].map(other => other?.innerText ?? "").join(" ");
    const ids = (one.getAttribute("aria-labelledby") ?? "").split(/\s+/);
    const names = [
      one.matches("select, textarea") ? "" : (one.innerText ?? one.textContent),
      one.matches("input[type=submit], input[type=button], input[type=reset]") ? one.value : "",
      texts(one.labels ?? []),
      one.getAttribute("aria-label"),
      texts(ids.map(id => document.getElementById(id))),
      ...["placeholder", "alt", "title"].map(name => one.getAttribute(name)),
      one.querySelector("img[alt]")?.alt,
      one.selectedOptions?.[0]?.label,
    ].map(name => (name ?? "").replace(/\s+/g, " ").trim().toWellFormed());
    return names.find(name => /[\p{L}\p{N}]/u.test(name)) ?? names.find(Boolean) ?? "";
  }

  function faultOf(one, box, width, height) {
    if (box.left < 0 || box.top < 0 || box.right > width || box.bottom > height) return "cut off by the screen's edge";
    if (Math.min(box.width, box.height) < SMALLEST) return `under ${SMALLEST} pixels wide or high`;
    if (one.matches(":disabled")) return "disabled";
    const lines = [...one.getClientRects()].filter(line => line.width);
    if (lines.some(line => line.top >= lines[0].top + lines[0].height / 2)) return "broken over several lines";
    const around = one instanceof SVGElement ? [] : [[0.2, 0.3], [0.8, 0.3], [0.2, 0.7], [0.8, 0.7]];
    const reached = ([x, y]) => one.contains(document.elementFromPoint(box.x + x * box.width, box.y + y * box.height));
    return [[0.5, 0.5], ...around].every(reached) ? "" : "covered by something else";
  }

  const inView = (box, width, height) =>
    box.width && box.height && box.right > 0 && box.bottom > 0 && box.x < width && box.y < height;
  const isVisible = one => one.checkVisibility({opacityProperty: true, visibilityProperty: true});

  function controls(width, height) {
    const shown = [...(document.body?.querySelectorAll("*") ?? [])].filter(one =>
      inView(one.getBoundingClientRect(), width, height) && reacts(one) && isVisible(one));
    const holds = (outer, inner) => outer !== inner && outer.contains(inner);
    const outermost = shown.filter(one => !shown.some(other => holds(other, one) && isWhole(other)));
    return outermost.filter(one => isWhole(one) || !outermost.some(other => holds(one, other))).map(one => {
      const box = one.getBoundingClientRect();
      return {
        name: nameOf(one),
        box: [box.left, box.top, box.right, box.bottom],
        takesText: one.matches("input, textarea") && TYPED.includes(one.type) && !one.readOnly,
        fault: faultOf(one, box, width, height),
      };
    });
  }

  // For each text node, its words that reach into view. One that cannot be read whole has no box.
  function words(width, height) {
    const found = [], range = new Range(), walker = document.createTreeWalker(document, NodeFilter.SHOW_TEXT);
    for (let node; (node = walker.nextNode()); ) {
      range.selectNode(node);
      if (!inView(range.getBoundingClientRect(), width, height) || !isVisible(node.parentElement)) continue;
      found.push([...node.data.matchAll(/\S+/g)].flatMap(({0: text, index}) => {
        range.setStart(node, index);
        range.setEnd(node, index + text.length);
        const box = range.getBoundingClientRect(), {left, top, right, bottom} = box;
        if (!inView(box, width, height)) return [];
        const shows = ([x, y]) => document.elementFromPoint(left + x * box.width, top + y * box.height);
        const whole = range.getClientRects().length === 1 && box.height >= SMALLEST &&
          left >= 0 && top >= 0 && right <= width && bottom <= height &&
          [[0.1, 0.3], [0.9, 0.7]].every(at => shows(at) === node.parentElement);
        return [{text: text.toWellFormed(), box: whole ? [left, top, right, bottom] : null}];
      }));
    }
    return found;
  }

  let still;
  async function settle() {
    if (!still) {  // a blinking caret would make a screenshot depend on its moment
      (still = new CSSStyleSheet()).replaceSync("* { caret-color: transparent !important }");
      document.adoptedStyleSheets.push(still);
    }
    await document.fonts.ready;
    for (const one of document.getAnimations()) {
      if (one.playbackRate && Number.isFinite(one.effect.getComputedTiming().endTime)) one.finish();
      else one.cancel();
    }
    return [scrollX, scrollY];
  }

  Object.defineProperty(window, "raytuneVlm", {value: Object.freeze({controls, words, settle})});
})();
