// Numbers, times and names as people read them.

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const whole = Math.floor(seconds);
  const pair = (large, unit, small, smallUnit) => `${large} ${unit}${small ? ` ${small} ${smallUnit}` : ""}`;
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min`;
  if (whole < 86400) return pair(Math.floor(whole / 3600), "h", Math.floor(whole / 60) % 60, "min");
  return pair(Math.floor(whole / 86400), "d", Math.floor(whole / 3600) % 24, "h");
}

export const age = (time) => duration(Math.max(Math.abs(Date.now() - new Date(time)) / 1000, 1));

const formatter = (options) => {
  const { format } = new Intl.DateTimeFormat("en-GB", options);
  return (time) => format(new Date(time));
};
export const clock = formatter({ timeStyle: "medium" });
export const minute = formatter({ timeStyle: "short" });
export const day = formatter({ day: "numeric", month: "short" });
export const date = formatter({ dateStyle: "medium" });
export const instant = formatter({ dateStyle: "medium", timeStyle: "long" });

export const words = (name) => name.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());
export const nodeName = (name) => (name === "__start__" ? "Start" : name === "__end__" ? "End" : name);
export const cut = (text, length) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);
export const asText = (value) => (typeof value === "string" && value ? value : JSON.stringify(value));
