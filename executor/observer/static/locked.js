// The page that asks for the token. It leads on to the very view that was asked for, and says when a token is wrong.
const here = new URL(location);
if (here.searchParams.has("token")) {
  document.getElementById("wrong").hidden = false;
  here.searchParams.delete("token");
  history.replaceState(null, "", here);
}

document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  here.searchParams.set("token", event.target.elements.token.value);
  location.replace(here);
};
