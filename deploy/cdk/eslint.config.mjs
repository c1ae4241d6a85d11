import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  { ignores: ["lib", "**/cdk.out", "example/*.js"] },
  js.configs.recommended,
  ...typescript.configs.strict,
];
