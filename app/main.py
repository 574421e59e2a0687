"""The review app. `m40clean review RUN` starts it; all its logic is in `m40clean.reviewing`."""

import sys
from functools import partial

import streamlit as st
import views

from m40clean.errors import BadInput
from m40clean.reviewing.desk import Desk
from m40clean.reviewing.queues import QUEUES
from m40clean.reviewing.workspace import open_workspace

_STYLE = """<style>
.stMainBlockContainer { padding: 3.9rem 1.2rem 0; }
.stMainBlockContainer > .stVerticalBlock { gap: 0.4rem; }
</style>"""


def own_desk() -> Desk:
    run, source, default_name = sys.argv[1:]
    space, desk = open_workspace(run, source), st.session_state.get("desk")
    # The name is kept in the address, so that it outlives a reload or a restart.
    name = desk.annotator if desk else st.query_params.get("annotator", "").strip() or default_name
    if desk is None or desk.space is not space:
        desk = st.session_state["desk"] = Desk(space, name)
    return desk


st.set_page_config(page_title="m40clean review", layout="wide")
st.html(_STYLE)
try:
    desk = own_desk()
    queue_pages = {
        queue: st.Page(partial(views.queue, desk, queue), title=queue.capitalize(), url_path=queue)
        for queue in QUEUES
    }
    pages = [
        st.Page(partial(views.overview, desk, queue_pages), title="Overview", default=True),
        *queue_pages.values(),
        *(
            st.Page(partial(view, desk), title=view.__name__.capitalize(), url_path=view.__name__)
            for view in (views.browse, views.team, views.export)
        ),
    ]
    if st.query_params.get("annotator") != desk.annotator:
        st.query_params["annotator"] = desk.annotator
    st.navigation(pages, position="top").run()
except (BadInput, OSError) as error:
    st.error("The review cannot go on. Decisions that were saved are safe.")
    st.text(str(error))
