// The results on held-out rows: a table of measures, and each row with its answers. It follows report.js.

const ROWS_AT_ONCE = 10;
let rowsShown = ROWS_AT_ONCE;

function measuresCard({ summary, table, notes }, title) {
  const line = (cells, index) => element("tr", "", ...cells.map((cell) => element(index ? "td" : "th", "", cell)));
  return element(
    "article", "card",
    title && element("h1", "", title),
    element("p", "verdict", summary),
    element("div", "scrolls", element("table", "", ...table.map(line))),
    list(notes),
  );
}

const gain = ({ answers }) => (answers.at(-1).reward ?? 0) - (answers[0].reward ?? 0);
const ORDERS = {
  lowest: (rows) => rows.sort((a, b) => a.answers.at(-1).reward - b.answers.at(-1).reward),
  rows: (rows) => rows,
  better: (rows) => rows.filter((row) => gain(row) > 0).sort((a, b) => gain(b) - gain(a)),
  worse: (rows) => rows.filter((row) => gain(row) < 0).sort((a, b) => gain(a) - gain(b)),
};

function rowCard(row, models) {
  const answers = row.answers.flatMap(({ reward, rewards, finished, failure, fault, turns: said }, index) => {
    const parts = Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${figure(value)}`);
    const facts = [parts.length > 0 && `reward ${figure(reward)}`, ...(parts.length > 1 ? parts : [])];
    const problems = [failure && `failed: ${failure}`, !failure && !finished && "cut off", fault && `missed for ${fault}`];
    const header = element(
      "header", "answer",
      element("b", index && gain(row) > 0 ? "up" : index && gain(row) < 0 ? "down" : "", models[index]),
      element("span", "quiet", facts.filter(Boolean).join(" · ")),
      element("span", "down", problems.filter(Boolean).join(" · ")),
    );
    return [header, ...turns(said)];
  });
  return element("div", "card", element("p", "quiet", row.place), ...turns([...row.prompt, ...row.reference]), ...answers);
}

function showAnswers() {
  const evaluation = evaluations[byId("evaluation").value];
  const words = byId("find").value.toLowerCase();
  const said = (row) => [row.prompt, row.reference, ...row.answers.map((answer) => answer.turns)].flat();
  const found = evaluation.rows.filter((row) => said(row).some(([, text]) => text.toLowerCase().includes(words)));
  const rows = ORDERS[byId("order").value](found);
  byId("measures").replaceChildren(...(evaluation.table && evaluation !== lead ? [measuresCard(evaluation)] : []));
  byId("answers").replaceChildren(...rows.slice(0, rowsShown).map((row) => rowCard(row, evaluation.models)));
  byId("shown").textContent = `${Math.min(rowsShown, rows.length)} of ${rows.length} rows`;
  byId("show-more").hidden = rows.length <= rowsShown;
}

if (lead?.table) byId("lead").append(measuresCard(lead, lead.name));
if (lead?.rows) evaluations.push(lead);
evaluations.forEach((evaluation, index) => byId("evaluation").add(new Option(evaluation.name, index)));
if (evaluations.length) {
  byId("held-out").hidden = false;
  byId("evaluation-choice").hidden = evaluations.length < 2;
  for (const id of ["evaluation", "order", "find"]) byId(id).oninput = () => ((rowsShown = ROWS_AT_ONCE), showAnswers());
  byId("show-more").onclick = () => ((rowsShown += 4 * ROWS_AT_ONCE), showAnswers());
  showAnswers();
}
