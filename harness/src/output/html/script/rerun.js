// A test's rerun command, from the templates of commands.rs.

/** `which` names the test in the label. */
function rerunView(test, which) {
  const template = data.commands.templates[data.commands.of_test[test]];
  if (!template) return null;
  const name = columns.name[test];
  const slots = [columns.classes[columns.class[test]], name, ...(name.match(/\w+/g) ?? [])];
  const pieces = template.pieces.map((piece) => (typeof piece === "number" ? slots[piece] : piece));
  const labels = {
    test: `Rerun ${which}`,
    file: "Rerun the whole file, since the error is outside any one test",
    suite: "Rerun the whole suite, since the error is outside any one test",
  };
  return fill(copyable(labels[template.runs], pieces.join("")), { class: "rerun" }, []);
}
