# Joins the report's markup, style and script into one string literal, for src/explain/report.cc.
set(page ${PROJECT_SOURCE_DIR}/src/explain/page/report)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page}.html ${page}.css ${page}.js)
file(READ ${page}.css style)
file(READ ${page}.js script)
file(READ ${page}.html markup)
string(CONFIGURE "${markup}" markup @ONLY)
file(CONFIGURE OUTPUT generated/report_page.inc CONTENT "R\"page(@markup@)page\"\n" @ONLY)
