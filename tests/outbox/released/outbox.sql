-- A dump of the table that the first release made, with two of its rows.
CREATE TABLE public.babelqueue_outbox (
    id bigint NOT NULL,
    queue text NOT NULL,
    body text NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    last_error text DEFAULT ''::text NOT NULL,
    holder text DEFAULT ''::text NOT NULL,
    due_at double precision DEFAULT 0 NOT NULL
);
ALTER TABLE public.babelqueue_outbox ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.babelqueue_outbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO public.babelqueue_outbox OVERRIDING SYSTEM VALUE VALUES (1, 'orders', '{"job":"urn:shop:orders:created","trace_id":"5910b1e0-741c-4ec5-9919-c42bb77c5b5a","data":{"n":1},"meta":{"id":"85c06f59-a557-47c8-a8ae-dc8d0b614f8f","queue":"orders","lang":"python","schema_version":1,"created_at":1798915211032},"attempts":0}', 0, '', '', 0);
INSERT INTO public.babelqueue_outbox OVERRIDING SYSTEM VALUE VALUES (2, 'default', '{"job":"urn:shop:orders:created","trace_id":"e357ad8f-4d39-414b-bc59-69ffa5c1f128","data":{"n":2},"meta":{"id":"50c59c0b-3432-4673-822f-1c15a23c92b9","queue":"default","lang":"python","schema_version":1,"created_at":1798915211033},"attempts":0}', 0, '', '', 0);
SELECT pg_catalog.setval('public.babelqueue_outbox_id_seq', 2, true);
ALTER TABLE ONLY public.babelqueue_outbox
    ADD CONSTRAINT babelqueue_outbox_due_at_id_key UNIQUE (due_at, id);
ALTER TABLE ONLY public.babelqueue_outbox
    ADD CONSTRAINT babelqueue_outbox_pkey PRIMARY KEY (id);
