const js = require("@eslint/js");

const globals = { process: "readonly", console: "readonly", fetch: "readonly" };

module.exports = [js.configs.recommended, { languageOptions: { globals } }, { files: ["**/*.js"], languageOptions: { sourceType: "commonjs" } }];
