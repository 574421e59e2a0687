// Shows a screen of m40clean.reviewing, and sends back the key that is pressed on it.
// Text from the data is only ever added as text nodes.

const BLUE = [0.43, 0.65, 0.92], ORANGE = [0.98, 0.63, 0.31], GREY = [0.76, 0.78, 0.82];
// A second press this soon after the first, or after a new screen, was not meant for that screen.
const SINCE_KEY_MS = 400, SINCE_SHOWN_MS = 120;
const KEY_NAMES = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓", Escape: "Esc", PageUp: "PgUp", PageDown: "PgDn" };

const board = (window.m40cleanBoard ??= { scene: new Scene(), sentAt: -Infinity });

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function picture(url) {
  return url ? Object.assign(document.createElement("img"), { src: url }) : element("i", "", "no shape");
}

function send(event) {
  const now = performance.now(), decides = !["open", "page"].includes(event.answer);
  if (board.waiting || (decides && (now - board.sentAt < SINCE_KEY_MS || now - board.shownAt < SINCE_SHOWN_MS))) return;
  Object.assign(board, { waiting: true, sentAt: now });
  board.root.dataset.state = "saving";
  board.trigger("event", { ...event, token: board.screen.token });
}

function panel(shape, tint, text = shape.caption, turn = undefined) {
  const canvas = element("canvas", "");
  board.views.push({ canvas, shape, tint, turn });
  return element("figure", "view", canvas, element("figcaption", "", text));
}

// Each mode returns the middle of the board and its keys: [key, label, what it does].
const answering = (extra = () => ({})) =>
  (board.screen.keys ?? []).map(({ key, label, answer, value }) => [key, label, () => send({ answer, value, ...extra(answer) })]);
const change = (update) => () => (update(), paint());

const MODES = {
  judge({ views }, state) {
    const [own, ...typical] = views;
    const main = panel(own, ORANGE, own.caption + (state.steps?.length ? `\nturned by ${state.steps.join(" ")}` : ""), state.turn);
    return [[main, element("div", "typical", ...typical.map((view) => panel(view, BLUE)))], answering()];
  },

  turn(screen, state) {
    state.steps ??= [];
    const turns = screen.turns.map(({ key, label, value, matrix }) => [key, label, change(() => {
      if (key === "a") Object.assign(state, { steps: [], turn: IDENTITY });
      state.steps.push(value);
      state.turn = times(matrix, state.turn ?? IDENTITY);
    })]);
    const [middle, keys] = MODES.judge(screen, state);
    const save = ["Enter", "Save turn", () => send({ answer: "rotate", value: state.steps.join(" ") })];
    return [middle, [save, ...turns, ["r", "Reset", change(() => Object.assign(state, { steps: [], turn: IDENTITY }))], ...keys]];
  },

  group({ views }, state) {
    state.keeper ??= 0, state.chosen ??= 1, state.apart ??= new Set();
    const figures = views.map((view, at) => {
      const role = state.apart.has(at) ? "differs" : at === state.keeper ? "KEEPER" : "to drop";
      const figure = panel(view, state.apart.has(at) ? GREY : at === state.keeper ? BLUE : ORANGE, `${at + 1} · ${role} · ${view.caption}`);
      figure.classList.toggle("chosen", at === state.chosen && views.length > 2);
      return figure;
    });
    figures.push(panel(views[state.chosen].overlay, GREY, `Overlay of 1 and ${state.chosen + 1}\nred where they differ`));
    const keys = answering((answer) => answer === "same" ? { value: views[state.keeper].id, apart: [...state.apart].map((at) => views[at].id) } : {});
    keys.push(...views.map((_, at) => [`${at + 1}`, "Keeper", change(() => (state.keeper = at, state.apart.delete(at)))]));
    if (views.length > 2) {
      keys.push(["ArrowRight", "Overlay next", change(() => (state.chosen = (state.chosen % (views.length - 1)) + 1))]);
      keys.push(["x", "That one differs", change(() => state.chosen === state.keeper || state.apart.delete(state.chosen) || state.apart.add(state.chosen))]);
    }
    return [[element("div", `group of-${figures.length}`, ...figures)], keys];
  },

  label({ views, classes }, state) {
    state.typed ??= "", state.at ??= -1;
    const lower = (entry) => entry.name.toLowerCase();
    const starts = classes.filter((entry) => lower(entry).startsWith(state.typed));
    const matches = [...starts, ...classes.filter((entry) => !starts.includes(entry) && lower(entry).includes(state.typed))];
    const current = matches[state.at], pick = (entry) => entry && send({ answer: "relabel", value: entry.name });
    const about = element("div", "about");
    const describe = (entry) => about.replaceChildren(...(entry
      ? [element("p", "", element("b", "", entry.name), ` ${entry.definition}`), element("div", "", ...entry.examples.map(picture))]
      : [element("p", "quiet", "Type the start of a class's name, then press Enter.")]));
    describe(current);
    const list = classes.map((entry) => Object.assign(
      element("button", entry === current ? "chosen" : matches.includes(entry) ? "" : "quiet", entry.name),
      { onclick: () => pick(entry), onpointermove: () => describe(entry) }));
    state.type = (key) => change(() => {
      state.typed = key === "Backspace" ? state.typed.slice(0, -1) : state.typed + key.toLowerCase();
      state.at = state.typed ? 0 : -1;
    })();
    const step = (by) => change(() => (state.at = (Math.max(state.at, by < 0 ? 0 : -1) + by + matches.length) % matches.length));
    const chooser = element("div", "chooser", element("p", "typed", state.typed || "\u00a0"), element("div", "classes", ...list), about);
    const keys = [["Enter", "Choose", () => pick(current)], ["ArrowDown", "Next class", step(1)], ["ArrowUp", "Previous", step(-1)]];
    return [[panel(views[0], ORANGE), chooser], [...keys, ...answering()]];
  },

  grid({ views = [], tiles, columns, cursor }) {
    if (board.cursor?.of !== cursor) board.cursor = { of: cursor, at: 0 };
    const at = cursor ? board.cursor.at : -1, keys = answering(() => ({ id: tiles[at]?.id }));
    const grid = element("div", cursor ? "tiles" : "tiles pairs", ...tiles.map((tile, n) => Object.assign(
      element("figure", n === at ? "chosen" : "", picture(tile.url), element("figcaption", "", tile.caption)),
      { onclick: cursor && (n === at ? keys.find(([key]) => key === "Enter")?.[2] : change(() => (board.cursor.at = n))) })));
    grid.style.gridTemplateColumns = `repeat(${columns}, minmax(0, 1fr))`;
    const moves = Object.entries({ ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns })
      .map(([key, by]) => [key, "", change(() => tiles[at + by] && (board.cursor.at += by))]);
    return [[...views.map((view) => panel(view, ORANGE)), grid], [...keys, ...(cursor ? moves : [])]];
  },

  matrix({ names, cells }) {
    const table = element("div", "matrix", element("span", ""), ...names.map((name) => element("span", "top", name)));
    table.style.gridTemplate = `80px repeat(${names.length}, minmax(0, 50px)) / 100px repeat(${names.length}, minmax(0, 70px))`;
    cells.forEach((counts, row) => {
      const total = counts.reduce((sum, count) => sum + count, 0);
      table.append(element("span", "", names[row]), ...counts.map((count, column) => {
        const cell = element("button", "", count ? `${count}` : "");
        const strength = count && (row === column ? count / total : 0.1 + (4 * count) / total);
        cell.style.background = row === column ? `rgba(110,165,235,${strength})` : `rgba(240,138,36,${strength})`;
        return Object.assign(cell, { disabled: !count, title: `${names[row]} taken for ${names[column]}`, onclick: () => send({ answer: "open", row, column }) });
      }));
    });
    return [[table], []];
  },
};

function paint() {
  const { screen, state, root } = board;
  board.views = [];
  const [middle, keys] = MODES[screen.mode]?.(screen, state) ?? [[], []];
  board.keys = [...keys, ["Ctrl+Z", "Undo", () => send({ answer: "undo" })]];
  const buttons = board.keys.filter(([, label]) => label).map(([key, label, act]) =>
    Object.assign(element("button", "", element("kbd", "", KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key)), label), { onclick: act }));
  root.replaceChildren(
    element("header", "", element("p", "", screen.text), element("span", "count", screen.count ?? "")),
    element("main", "", ...middle),
    element("footer", "", ...buttons),
    element("p", "said", screen.said || (board.views.length ? "Drag, or hold Shift with the arrow keys, to turn the views." : "\u00a0")));
  root.querySelector(".classes .chosen")?.scrollIntoView({ block: "nearest" });
  board.scene.show(board.views);
}

function onKey(event) {
  const typing = event.target.matches?.("textarea, input:not([type=radio], [type=checkbox])");
  const command = event.ctrlKey || event.metaKey;
  if (typing || !board.root.isConnected || event.altKey || (command && event.key !== "z")) return;
  const name = command ? "Ctrl+Z" : event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const orbit = event.shiftKey && { ArrowLeft: [-0.3, 0], ArrowRight: [0.3, 0], ArrowUp: [0, -0.3], ArrowDown: [0, 0.3] }[name];
  const known = board.keys.find(([key]) => key === name);
  if (orbit) board.scene.orbit(...orbit);
  // A key that is held down must not decide screen after screen.
  else if (known) (!event.repeat || name.startsWith("Arrow")) && known[2]();
  else if (board.state.type && (name.length === 1 || name === "Backspace")) board.state.type(name);
  else return;
  event.preventDefault();
  event.stopPropagation();
}

export default function ({ data, parentElement, setTriggerValue }) {
  const root = parentElement.querySelector(".board") ?? parentElement.appendChild(element("div", "board"));
  if (board.screen?.token !== data.token) {
    Object.assign(board, { state: {}, shownAt: performance.now() });
    board.scene.clear();
  }
  Object.assign(board, { root, screen: data, trigger: setTriggerValue, waiting: false });
  root.style.height = `calc(100vh - ${76 + data.above}px)`;
  paint();
  Object.assign(root.dataset, { state: "ready", token: data.token });
  if (!board.listening) {
    board.listening = true;
    window.addEventListener("keydown", onKey, true);
    window.addEventListener("resize", () => board.scene.draw());
  }
}
