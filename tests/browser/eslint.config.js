import js from "@eslint/js";

export default [
  js.configs.recommended,
  // The type check finds unknown names, across files too.
  { rules: { "no-undef": "off" } },
  {
    // They are served as one script.
    files: ["src/web/page/*.js"],
    languageOptions: { sourceType: "script" },
    rules: { "no-unused-vars": ["error", { vars: "local" }] },
  },
];
