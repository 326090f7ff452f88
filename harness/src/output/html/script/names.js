// How links and searches spell a test. The spellings are those of triage/src/known/key.rs.

/** The name that the terminal prints. It is the same in every run. */
function fullNameOf(test) {
  const key = classOf(test) ? `${classOf(test)}::${nameOf(test)}` : nameOf(test);
  return suiteOf(test).is_named ? `${suiteOf(test).label}: ${key}` : key;
}

const testsCalled = (name) =>
  allTests.filter((test) => name.endsWith(nameOf(test)) && fullNameOf(test) === name);

/** Tests may print alike, as `a::b` of `A` and `b` of `A::a` do. The second is `name #2`. */
function linkTo(test) {
  const position = testsCalled(fullNameOf(test)).indexOf(test) + 1;
  return position > 1 ? `${fullNameOf(test)} #${position}` : fullNameOf(test);
}

/** In lower case, and with a dot for every separator. */
const dotted = (text) => text.toLowerCase().replace(/:+|\//g, ".");

let dottedKeysCache;

/** For each test, `.class.name.` in dotted form. */
function dottedKeys() {
  if (!dottedKeysCache) {
    const classes = columns.classes.map((name) => `.${dotted(name)}.`);
    const keyOf = (test) => `${classes[columns.class[test]]}${dotted(nameOf(test))}.`;
    dottedKeysCache = allTests.map(keyOf);
  }
  return dottedKeysCache;
}

/** `text` in dotted form, and the same if it is read as pytest's node id or as a Python file. */
function dottedForms(text) {
  const asNodeId = text.replace(/^(?:\.\/)*([^[]*?)\.py(?::+|$)/, "$1.");
  return [...new Set([text, asNodeId])].map(dotted);
}

/** Splits `suite: key`. Without the name of one of the run's suites, all of it is the key. */
function splitSuite(name) {
  const suite = suites.find(({ label }) => name.startsWith(`${label}: `));
  return [suite, suite ? name.slice(suite.label.length + 2) : name];
}

/** The tests that a link names: by `linkTo`, or else by any key that the list would accept. */
function linkedTests(link) {
  const [, name, position] = link.match(/^(.*) #(\d+)$/s) ?? [];
  const exact = testsCalled(link)[0] ?? (name && testsCalled(name)[position - 1]);
  if (Number.isInteger(exact)) return [exact];
  const [suite, key] = splitSuite(link);
  const endings = dottedForms(key).map((form) => `.${form.replace(/\.$/, "")}.`);
  const isSpelled = (test) =>
    (key.endsWith(nameOf(test)) || (key.endsWith(".py") && !classOf(test))) &&
    endings.some((ending) => dottedKeys()[test].endsWith(ending));
  return (suite?.tests ?? allTests).filter(isSpelled);
}
